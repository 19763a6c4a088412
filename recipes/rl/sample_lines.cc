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

}  // namespace

std::vector<Metrics> SampleLines(const Step& step, const v1::JobSpec& job) {
  std::vector<Metrics> lines;
  lines.reserve(step.samples.size());
  for (const Sample& sample : step.samples) {
    const Prompt& prompt = step.PromptOf(sample);
    Metrics& line = lines.emplace_back(Metrics{{"row", prompt.row},
                                               {"sample", sample.completion.number},
                                               {"response", sample.score.text},
                                               {"stop", NameOf(sample.completion.finish())},
                                               {"reward", sample.reward},
                                               {"advantage", sample.advantage},
                                               {"weight_version", sample.completion.weight_version},
                                               {"dropped", sample.dropped}});
    const std::vector<Metrics> sequences = SequenceFields(sample, prompt, job);
    if (sample.completion.episode != nullptr)
      line["messages"] = Metrics::parse(sample.completion.episode->messages_json);
    line.update(sequences.front());
    if (sequences.size() > 1)
      line["further_sequences"] = std::vector(sequences.begin() + 1, sequences.end());
  }
  return lines;
}

}  // namespace rankherd
