// This file defines Sequence, which is the form in which a driver passes tokens to a model.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "rankherd/samples.h"

namespace rankherd {

// A Prefix is the start of one or more sequences, such as a prompt. It gets no loss.
struct Prefix {
  std::vector<int32_t> tokens;
  std::vector<PromptImage> images = {};
};

// If adjacent sequences hold the same SharedPrefix, a model computes that prefix once for them.
using SharedPrefix = std::shared_ptr<const Prefix>;

inline SharedPrefix PrefixOf(const Prompt& prompt) {
  return std::make_shared<const Prefix>(Prefix{prompt.tokens, prompt.images});
}

// A Sequence is a prefix, which must not be empty, and the tokens that follow it. Each list after
// `tokens` either has one entry for each of those tokens, or is empty.
struct Sequence {
  bool IsTarget(size_t token) const { return mask.empty() || mask[token]; }

  SharedPrefix prefix;
  std::vector<int32_t> tokens = {};
  // The mask is true for a target, which is a token that gets a log-prob and a loss. Any other
  // token, such as a tool's reply, is only read, and costs no logits. An empty mask is all true.
  std::vector<bool> mask = {};
  // The weights must already include the loss's normalization, such as 1 / the number of targets in
  // the batch. Empty weights and advantages count as 0.
  std::vector<float> weights = {};
  std::vector<float> advantages = {};
  // If one sequence of a call has one of these lists, all sequences of the call must have it.
  std::vector<float> old_logprobs = {};
  std::vector<float> ref_logprobs = {};
  std::vector<float> rollout_logprobs = {};
  // Only a critic reads these two. Without `old_values`, its loss is not clipped.
  std::vector<float> old_values = {};
  std::vector<float> returns = {};
};

// Copies each sample into a sequence whose targets are the response's tokens.
std::vector<Sequence> ToSequences(std::span<const SampleView> samples);

// A Turn is one request of a conversation, with all that the model read and all that it sampled.
struct Turn {
  Prefix prompt;
  Completion completion;
};

// Returns whether the prompt of `later` is all that `earlier` read and sampled, followed by text.
bool Extends(const Turn& later, const Turn& earlier);

// Returns the sequences of a conversation, with their masks and `rollout_logprobs`. A turn is
// merged into the sequence of the turn before it if it extends that turn. Otherwise, as when a chat
// template rewrites the history, the turn starts a new sequence. The targets are exactly the
// sampled tokens, and each has the context in which it was sampled.
std::vector<Sequence> MergeTurns(std::span<const Turn> turns);

}  // namespace rankherd
