// A Sample's lists have an entry for each token that the policy sampled. This file converts them to
// and from the lists of the sample's sequences, which in an episode also have tokens that the
// policy only read.
#pragma once

#include <span>
#include <vector>

#include "recipes/rl/step.h"

namespace rankherd {

// Returns the sample's sequences, with only their prefixes, tokens and masks. `prompt` is the
// prefix of a sample that is not an episode.
inline std::vector<Sequence> BareSequences(const Sample& sample, const SharedPrefix& prompt) {
  if (sample.completion.episode == nullptr) return {{prompt, sample.completion.tokens}};
  std::vector<Sequence> sequences;
  for (const Sequence& own : sample.completion.episode->sequences)
    sequences.push_back({own.prefix, own.tokens, own.mask});
  return sequences;
}

// Returns a list for each sequence, with `values` at its targets and 0 elsewhere. Without any
// values, the lists are empty.
template <class T>
std::vector<std::vector<T>> Scattered(const std::vector<T>& values,
                                      std::span<const Sequence> sequences) {
  std::vector<std::vector<T>> lists(sequences.size());
  auto next = values.begin();
  for (size_t i = 0; i < sequences.size() && !values.empty(); ++i) {
    for (size_t token = 0; token < sequences[i].tokens.size(); ++token)
      lists[i].push_back(sequences[i].IsTarget(token) ? *next++ : T());
  }
  return lists;
}

// Stores in `field` of each sample the entries at its targets. `lists` has one list for each
// sequence of the samples.
inline void Gather(const TokenLogProbs& lists, std::span<Sample> samples,
                   std::vector<float> Sample::* field) {
  auto list = lists.begin();
  for (Sample& sample : samples) {
    if (sample.completion.episode == nullptr) {
      sample.*field = *list++;
      continue;
    }
    (sample.*field).clear();
    for (const Sequence& sequence : sample.completion.episode->sequences) {
      for (size_t token = 0; token < sequence.tokens.size(); ++token) {
        if (sequence.IsTarget(token)) (sample.*field).push_back((*list)[token]);
      }
      ++list;
    }
  }
}

}  // namespace rankherd
