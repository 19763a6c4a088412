// This file sets the chunk and buffer sizes that workers use. The memory estimate reads them too.
#pragma once

#include <algorithm>
#include <cstdint>

namespace rankherd {

// Returns the maximum number of logits that training materializes at once. Each chunk of logits
// adds to the whole gradient of the LM head, and on a GPU that takes as long as a small chunk's
// arithmetic.
constexpr int64_t LogitChunkElements(bool on_gpu) { return int64_t{1} << (on_gpu ? 27 : 26); }

// Returns the default token budget of a micro-batch, given the tokens of the largest group of
// samples with their shared prompt. A CPU is as fast with a thousand tokens as with more, so it
// takes more only to keep a group together. The budget depends on nothing that a recovery changes.
constexpr int64_t AutomaticTokenBudget(bool on_gpu, int64_t group_tokens) {
  return on_gpu ? 4096 : std::clamp<int64_t>(group_tokens, 1024, 4096);
}

// The number of blocks whose gradient reductions may overlap with the next block's backward pass.
inline constexpr int kReductionsInFlight = 2;

// The maximum number of bytes that a rank sends, and receives, at once when weights are resharded.
inline constexpr int64_t kBucketBytes = 128 << 20;

// The maximum number of tokens that the generation engine prefills in one pass.
inline constexpr int kPrefillTokens = 8192;

// The maximum number of cached tokens whose keys and values a prefill copies out of one layer's
// cache. Only a single longer sequence may exceed it.
inline constexpr int kPrefillContextTokens = 4 * kPrefillTokens;

// The maximum number of sequences that are decoded together.
inline constexpr int kMaxDecodeRows = 512;

// A batch of prompts is dealt out to the rollout's replicas in whole groups of samples. If the last
// round of dealing leaves most replicas out, each group in it is split into this many parts.
constexpr int64_t PartsOfLastGroups(int64_t prompts, int64_t samples, int64_t replicas) {
  return prompts % replicas == 0 ? 1 : std::min(samples, replicas / (prompts % replicas));
}

// The maximum number of page-table entries in one paged-attention launch on a GPU. CUDA's own limit
// for a launch is 65,535.
inline constexpr int64_t kMaxPageVisits = 8192;

// Returns the number of tokens in a page of the KV cache. On a GPU, FlashAttention treats each page
// as a separate problem, and would waste most of its work on a small page.
constexpr int64_t PageTokens(bool on_gpu) { return on_gpu ? 256 : 32; }

// Returns the number of tokens in one chunk of a gated delta net's recurrence. Larger chunks take
// more arithmetic, but fewer steps in sequence, and on a GPU each step costs several launches.
constexpr int64_t ScanChunkTokens(bool on_gpu) { return on_gpu ? 64 : 32; }

// Returns the number of key heads that the recurrence computes together, if each has `elements`
// inputs. That bounds its temporaries, and keeps them in a CPU's cache.
constexpr int64_t ScanHeadsAtOnce(bool on_gpu, int64_t elements) {
  return std::max<int64_t>(1, (int64_t{1} << (on_gpu ? 25 : 19)) / std::max<int64_t>(1, elements));
}

// A job fits if its tensors take no more than this fraction of a GPU's memory. The rest is left for
// the CUDA context, NCCL's buffers and fragmentation.
inline constexpr double kUsableShareOfGpu = 0.9;

// Returns the default fraction of a device's memory for the KV cache. It is smaller on a CPU, where
// all of a node's workers share the memory. A GPU belongs to one worker.
constexpr double DefaultCacheFraction(bool on_gpu) { return on_gpu ? 0.25 : 0.1; }

}  // namespace rankherd
