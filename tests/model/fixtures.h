// The tiny models that transformers wrote, on each device, and the batch that it scored.
#pragma once

#include <deque>
#include <string>
#include <tuple>

#include "plan/batch_plan.h"
#include "plan/json_file.h"
#include "rankherd/actor.h"
#include "tests/support/testing.h"
#include "worker/checkpoint/load.h"
#include "worker/model/device.h"

namespace rankherd {

// By architecture and device.
class TinyModel : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    if (device_name() == "cpu" || at::hasCUDA()) return;
    ASSERT_FALSE(GpuRequired());
    GTEST_SKIP() << "needs a GPU";
  }

  static fs::path folder() { return Fixture(std::get<0>(GetParam())); }
  static const std::string& device_name() { return std::get<1>(GetParam()); }
  static at::TensorOptions Options(at::ScalarType type = at::kFloat) {
    return at::TensorOptions(UseDevice(device_name())).dtype(type);
  }
  static Weights Load(at::ScalarType type = at::kFloat) {
    return ValueOrThrow(LoadWeights(folder(), Options(type)));
  }
};

inline auto EveryModelAndDevice() {
  return testing::Combine(testing::Values("llama", "qwen2", "qwen3"),
                          testing::Values("cpu", "cuda:0"));
}

inline std::string ModelAndDeviceName(const testing::TestParamInfo<TinyModel::ParamType>& info) {
  return std::get<0>(info.param) + "_" + std::get<1>(info.param).substr(0, 4);
}

// tests/fixtures/batch.json
class FixtureBatch {
 public:
  FixtureBatch() : json_(ValueOrThrow(ReadJsonObject(Fixture("batch.json")))) {
    size_t tokens = 0;
    for (const nlohmann::json& group : json_["groups"]) {
      const std::span<const int32_t> prompt = tokens_.emplace_back(group["prompt"]);
      for (const nlohmann::json& sample : group["samples"]) {
        samples_.push_back({.prompt = prompt,
                            .response = tokens_.emplace_back(sample["response"]),
                            .advantage = sample["advantage"],
                            .old_logprobs = floats_.emplace_back(sample["old_logprobs"]),
                            .ref_logprobs = floats_.emplace_back(sample["ref_logprobs"])});
        tokens += samples_.back().response.size();
      }
    }
    for (SampleView& sample : samples_) sample.weight = 1 / static_cast<float>(tokens);
  }

  // The micro-batches of all `ranks`, fillers included, for one model to run in turn.
  wire::BackwardRequest Request(int64_t token_budget = 4096, int ranks = 1) const {
    wire::BackwardRequest request;
    request.set_temperature(json_["temperature"]);
    request.set_clip_low(json_["clip_low"]);
    request.set_clip_high(json_["clip_high"]);
    request.set_kl_coef(json_["kl_coef"]);
    for (const RankPlan& plan : PlanBatches(samples_, ranks, token_budget)) {
      request.mutable_micro_batches()->Add(plan.micro_batches.begin(), plan.micro_batches.end());
    }
    return request;
  }

 private:
  const nlohmann::json json_;
  std::deque<std::vector<int32_t>> tokens_;
  std::deque<std::vector<float>> floats_;
  std::vector<SampleView> samples_;
};

// Rank 0 of a group whose other members, if any, never show up.
class LonelyRendezvous final : public Rendezvous {
 public:
  explicit LonelyRendezvous(int size) : size_(size) {}

  const std::string& name() const override { return name_; }
  int rank() const override { return 0; }
  int size() const override { return size_; }
  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view data) override {
    return std::vector<std::string>(size_, std::string(data));
  }

 private:
  const std::string name_ = "lonely";
  const int size_;
};

}  // namespace rankherd
