// Batches of samples to train on: the one that transformers scored, and random ones.
#pragma once

#include <deque>
#include <vector>

#include "absl/strings/escaping.h"
#include "batch/batch_plan.h"
#include "common/json_file.h"
#include "rankherd/wire/trained_model.pb.h"
#include "tests/support/testing.h"

namespace rankherd {

// The fixtures of the families whose layers differ from Llama's and Qwen3's.
inline const std::vector<std::string>& Families() {
  static const auto* const names =
      new std::vector<std::string>{"mistral", "smollm3",  "phi3",    "olmo2",      "olmo3",
                                   "gemma3",  "glm4_moe", "qwen3_5", "qwen3_5_moe"};
  return *names;
}

class Samples {
 public:
  // Those that the fixture `model` was scored on.
  static Samples OfFixture(const std::string& model = "") {
    Samples samples;
    const std::string usual =
        Exists(Fixture(model) / "preprocessor_config.json") ? "pictures.json" : "batch.json";
    const nlohmann::json expected =
        ReadJsonObject(Fixture(model) / "expected.json").value_or(nlohmann::json::object());
    const nlohmann::json batch =
        ValueOrThrow(ReadJsonObject(Fixture(expected.value("batch", usual))));
    for (const nlohmann::json& group : batch["groups"]) {
      const std::span<const int32_t> prompt = samples.tokens_.emplace_back(group["prompt"]);
      std::vector<PromptImage>& images = samples.images_.emplace_back();
      for (const nlohmann::json& image : group.value("images", nlohmann::json())) {
        images.push_back({image["start"], image["rows"], image["columns"]});
        absl::Base64Unescape(image["pixels"].get<std::string>(), &images.back().pixels);
      }
      for (const nlohmann::json& sample : group["samples"]) {
        samples.Add(prompt, sample["response"], sample["advantage"], sample["old_logprobs"],
                    sample["ref_logprobs"]);
      }
    }
    return samples;
  }

  // With the fixture's settings of the loss.
  static wire::BackwardRequest Settings() {
    wire::BackwardRequest request;
    request.set_temperature(Json()["temperature"]);
    for (const char* name : {"clip_low", "clip_high"})
      (*request.mutable_settings())[name] = Json()[name];
    request.set_kl_coef(Json()["kl_coef"]);
    return request;
  }

  Samples() = default;
  Samples(Samples&&) = default;

  // A prompt, and a response of each length. `images` get random pixels, for the fixtures' towers.
  void AddGroup(Dice& dice, int prompt_length, const std::vector<int>& response_lengths,
                std::vector<PromptImage> images = {}) {
    for (PromptImage& image : images_.emplace_back(std::move(images))) {
      image.pixels.resize(size_t{3} * 8 * 8 * image.rows * image.columns);
      for (char& value : image.pixels) value = static_cast<char>(dice.Roll(0, 255));
    }
    const auto tokens = [&](int count) {
      std::vector<int32_t> drawn(count);
      for (int32_t& token : drawn) token = dice.Roll(0, 299);
      return drawn;
    };
    const auto logprobs = [&](int count) {
      std::vector<float> drawn(count);
      for (float& logprob : drawn) logprob = static_cast<float>(dice.Roll(-650, -550)) / 100;
      return drawn;
    };
    const std::span<const int32_t> prompt = tokens_.emplace_back(tokens(prompt_length));
    for (const int length : response_lengths) {
      const float advantage = static_cast<float>(dice.Roll(-20, 19)) / 10 + 0.05F;
      const std::vector<float> old_logprobs = logprobs(length);
      const std::vector<float> ref_logprobs = logprobs(length);
      Add(prompt, tokens(length), advantage, old_logprobs, ref_logprobs);
    }
  }

  // Weighted for the mean over all tokens.
  std::vector<SampleView> views() const {
    std::vector<SampleView> weighted = views_;
    const float weight = 1 / static_cast<float>(targets());
    for (SampleView& view : weighted) view.weight = weight;
    return weighted;
  }

  std::vector<Sequence> sequences() const { return ToSequences(views()); }

  int64_t targets() const {
    int64_t count = 0;
    for (const SampleView& view : views_) count += std::ssize(view.response);
    return count;
  }

  // As in a step's first update, where every ratio is 1.
  void ForgetOldLogProbs() {
    for (SampleView& view : views_) view.old_logprobs = {};
  }

  // The micro-batches of all `ranks`, fillers included, for one model to run in turn.
  wire::BackwardRequest Request(int64_t token_budget = 4096, int ranks = 1) const {
    wire::BackwardRequest request = Settings();
    for (const RankPlan& plan : PlanBatches(sequences(), ranks, token_budget)) {
      request.mutable_micro_batches()->Add(plan.micro_batches.begin(), plan.micro_batches.end());
      for (const auto& [number, pixels] : plan.pixels)
        (*request.mutable_pixels())[number] = *pixels;
    }
    return request;
  }

 private:
  static const nlohmann::json& Json() {
    static const auto* const json =
        new nlohmann::json(ValueOrThrow(ReadJsonObject(Fixture("batch.json"))));
    return *json;
  }

  void Add(std::span<const int32_t> prompt, std::vector<int32_t> response, float advantage,
           std::vector<float> old_logprobs, std::vector<float> ref_logprobs) {
    views_.push_back({.prompt = prompt,
                      .response = tokens_.emplace_back(std::move(response)),
                      .advantage = advantage,
                      .old_logprobs = floats_.emplace_back(std::move(old_logprobs)),
                      .ref_logprobs = floats_.emplace_back(std::move(ref_logprobs)),
                      .images = images_.back()});
  }

  std::deque<std::vector<int32_t>> tokens_;
  std::deque<std::vector<float>> floats_;
  // By group.
  std::deque<std::vector<PromptImage>> images_;
  std::vector<SampleView> views_;
};

}  // namespace rankherd
