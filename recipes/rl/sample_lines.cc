#include "recipes/rl/sample_lines.h"

#include <array>
#include <charconv>

#include "recipes/rl/sampled_tokens.h"

namespace rankherd {
namespace {

// Returns `values` as a JSON array in which each float has the shortest decimal form that parses
// back to the same float.
Metrics ShortFloats(std::span<const float> values) {
  Metrics list = Metrics::array();
  for (const float value : values) {
    std::array<char, 32> text{};
    double widened = NAN;
    std::from_chars(text.begin(), std::to_chars(text.begin(), text.end(), value).ptr, widened);
    list.push_back(widened);
  }
  return list;
}

std::string_view NameOf(Completion::Finish finish) {
  if (finish == Completion::Finish::kLength) return "length";
  return finish == Completion::Finish::kStopToken ? "eos" : "string";
}

std::vector<int64_t> VersionOfEachToken(const Completion& completion) {
  std::vector<int64_t> versions;
  for (const auto& [version, tokens] : completion.versions)
    versions.insert(versions.end(), tokens, version);
  return versions;
}

// Returns the fields that describe the tokens of each sequence of a sample.
std::vector<Metrics> SequenceFields(const Sample& sample, const Prompt& prompt,
                                    const v1::JobSpec& job) {
  const auto prefix = std::make_shared<const Prefix>(Prefix{prompt.tokens});
  std::vector<Sequence> sequences = BareSequences(sample, prefix);
  if (sequences.empty()) sequences.push_back({prefix});
  std::vector<Metrics> fields;
  for (const Sequence& sequence : sequences) {
    fields.push_back({{"prompt_ids", sequence.prefix->tokens}, {"response_ids", sequence.tokens}});
    if (sample.completion.episode != nullptr)
      fields.back()["response_mask"] = std::vector<int>(sequence.mask.begin(), sequence.mask.end());
  }
  const auto add = [&](const char* name, const std::vector<float>& values) {
    const TokenLogProbs lists = Scattered(values, sequences);
    for (size_t i = 0; i < lists.size(); ++i) fields[i][name] = ShortFloats(lists[i]);
  };
  add("rollout_logprobs", sample.completion.logprobs);
  add("ref_logprobs", sample.ref_logprobs);
  if (!sample.values.empty()) {
    add("values", sample.values);
    add("returns", sample.returns);
    add("token_advantages", sample.token_advantages);
  }
  const auto versions = Scattered(VersionOfEachToken(sample.completion), sequences);
  for (size_t i = 0; i < fields.size(); ++i) {
    if (sample.ref_logprobs.empty()) fields[i]["ref_logprobs"] = nullptr;
    if (job.rollout().max_staleness() > 0) fields[i]["token_versions"] = versions[i];
  }
  return fields;
}

std::span<const int32_t> PromptTokensOf(const Step& step, const Sample& sample) {
  const auto& episode = sample.completion.episode;
  return episode != nullptr && !episode->sequences.empty()
             ? episode->sequences.front().prefix->tokens
             : step.PromptOf(sample).tokens;
}

// The fields by which results/samples.cc filters come first, where it finds them without parsing.
Metrics ReadableFields(const Sample& sample, const Prompt& prompt, const std::string& prompt_text) {
  Metrics line = {{"row", prompt.row},
                  {"sample", sample.completion.number},
                  {"source", prompt.source},
                  {"reward", sample.reward},
                  {"prompt", prompt_text},
                  {"response", sample.score.text},
                  {"answer", prompt.answer},
                  {"stop", NameOf(sample.completion.finish())},
                  {"rewards", sample.score.figures},
                  {"notes", sample.score.notes},
                  {"advantage", sample.advantage},
                  {"weight_version", sample.completion.weight_version},
                  {"dropped", sample.dropped}};
  if (!sample.score.failure.empty()) line["failure"] = sample.score.failure;
  if (sample.completion.episode != nullptr)
    line["messages"] = Metrics::parse(sample.completion.episode->messages_json);
  return line;
}

absl::StatusOr<std::vector<Metrics>> LinesOf(const std::vector<const Sample*>& samples,
                                             const Step& step, Training& training,
                                             bool with_tokens) {
  std::vector<Metrics> lines;
  if (samples.empty()) return lines;
  // Consecutive samples mostly have the same prompt, which is decoded once.
  std::vector<std::span<const int32_t>> prompts;
  std::vector<size_t> prompt_of;
  for (const Sample* sample : samples) {
    const std::span<const int32_t> tokens = PromptTokensOf(step, *sample);
    if (prompts.empty() || !std::ranges::equal(tokens, prompts.back())) prompts.push_back(tokens);
    prompt_of.push_back(prompts.size() - 1);
  }
  RH_ASSIGN(const std::vector<std::string> texts, training.data().Decode(prompts));
  for (size_t i = 0; i < samples.size(); ++i) {
    const Prompt& prompt = step.PromptOf(*samples[i]);
    Metrics& line = lines.emplace_back(ReadableFields(*samples[i], prompt, texts[prompt_of[i]]));
    if (!with_tokens) continue;
    const std::vector<Metrics> sequences = SequenceFields(*samples[i], prompt, training.spec());
    line.update(sequences.front());
    if (sequences.size() > 1)
      line["further_sequences"] = std::vector(sequences.begin() + 1, sequences.end());
  }
  return lines;
}

std::vector<const Sample*> AllSamplesOf(const Step& step) {
  std::vector<const Sample*> samples;
  samples.reserve(step.samples.size());
  for (const Sample& sample : step.samples) samples.push_back(&sample);
  return samples;
}

}  // namespace

absl::StatusOr<std::vector<Metrics>> SampleLines(const Step& step, Training& training) {
  return LinesOf(AllSamplesOf(step), step, training, /*with_tokens=*/true);
}

absl::StatusOr<std::vector<Metrics>> FewSampleLines(const Step& step, Training& training) {
  const size_t wanted = training.spec().log().few_samples();
  const size_t group_size = step.samples.size() / step.prompts.size();
  std::vector<const Sample*> few;
  for (size_t first = 0; first < step.samples.size() && few.size() < wanted; first += group_size) {
    const auto [worst, best] = std::ranges::minmax_element(
        std::span(step.samples).subspan(first, group_size), {},
        [](const Sample& sample) { return sample.scored() ? sample.reward : -HUGE_VAL; });
    few.push_back(&*best);
    if (worst != best && few.size() < wanted) few.push_back(&*worst);
  }
  return LinesOf(few, step, training, /*with_tokens=*/false);
}

absl::StatusOr<std::vector<Metrics>> ValidationLines(const Step& batch, Training& training) {
  return LinesOf(AllSamplesOf(batch), batch, training, training.spec().log().samples());
}

}  // namespace rankherd
