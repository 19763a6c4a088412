#include "rankherd/sequence.h"

#include <algorithm>

namespace rankherd {
namespace {

bool PointToOnePrompt(const SampleView& a, const SampleView& b) {
  return a.prompt.data() == b.prompt.data() && a.prompt.size() == b.prompt.size() &&
         a.images.data() == b.images.data() && a.images.size() == b.images.size();
}

template <class T>
std::vector<T> CopyOf(std::span<const T> values) {
  return {values.begin(), values.end()};
}

}  // namespace

std::vector<Sequence> ToSequences(std::span<const SampleView> samples) {
  std::vector<Sequence> sequences;
  sequences.reserve(samples.size());
  SharedPrefix prefix;
  for (size_t i = 0; i < samples.size(); ++i) {
    const SampleView& sample = samples[i];
    if (i == 0 || !PointToOnePrompt(samples[i - 1], sample))
      prefix = std::make_shared<const Prefix>(Prefix{CopyOf(sample.prompt), CopyOf(sample.images)});
    sequences.push_back({.prefix = prefix,
                         .tokens = CopyOf(sample.response),
                         .weights = std::vector(sample.response.size(), sample.weight),
                         .advantages = std::vector(sample.response.size(), sample.advantage),
                         .old_logprobs = CopyOf(sample.old_logprobs),
                         .ref_logprobs = CopyOf(sample.ref_logprobs),
                         .rollout_logprobs = CopyOf(sample.rollout_logprobs)});
  }
  return sequences;
}

bool Extends(const Turn& later, const Turn& earlier) {
  const std::span<const int32_t> tokens = later.prompt.tokens;
  const std::vector<int32_t>& read = earlier.prompt.tokens;
  const std::vector<int32_t>& sampled = earlier.completion.tokens;
  return tokens.size() >= read.size() + sampled.size() &&
         std::ranges::equal(tokens.first(read.size()), read) &&
         std::ranges::equal(tokens.subspan(read.size(), sampled.size()), sampled) &&
         later.prompt.images == earlier.prompt.images;
}

std::vector<Sequence> MergeTurns(std::span<const Turn> turns) {
  std::vector<Sequence> sequences;
  for (size_t i = 0; i < turns.size(); ++i) {
    const auto& [prompt, completion] = turns[i];
    if (i == 0 || !Extends(turns[i], turns[i - 1]))
      sequences.push_back({.prefix = std::make_shared<const Prefix>(prompt)});
    Sequence& sequence = sequences.back();
    sequence.tokens = CopyOf(std::span(prompt.tokens).subspan(sequence.prefix->tokens.size()));
    sequence.mask.resize(sequence.tokens.size(), false);
    sequence.rollout_logprobs.resize(sequence.tokens.size(), 0);

    std::ranges::copy(completion.tokens, std::back_inserter(sequence.tokens));
    sequence.mask.resize(sequence.tokens.size(), true);
    std::ranges::copy(completion.logprobs, std::back_inserter(sequence.rollout_logprobs));
  }
  return sequences;
}

}  // namespace rankherd
