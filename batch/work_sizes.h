// This file sets the chunk and buffer sizes that workers use. The memory estimate reads them too.
#pragma once

#include <cstdint>

namespace rankherd {

// The maximum number of logits that training materializes at once.
inline constexpr int64_t kLogitChunkElements = int64_t{1} << 26;

// The number of blocks whose gradient reductions may overlap with the next block's backward pass.
inline constexpr int kReductionsInFlight = 2;

// The maximum number of bytes that a rank sends, and receives, at once when weights are resharded.
inline constexpr int64_t kBucketBytes = 128 << 20;

// The maximum number of tokens in one prefill, which only a single longer prompt may exceed.
inline constexpr int kPrefillTokens = 8192;

// The maximum number of sequences that are decoded together.
inline constexpr int kMaxDecodeRows = 512;

// The maximum number of page-table entries in one paged-attention launch on a GPU. CUDA's own limit
// for a launch is 65,535.
inline constexpr int64_t kMaxPageVisits = 8192;

// Returns the number of tokens in a page of the KV cache. On a GPU, FlashAttention treats each page
// as a separate problem, and would waste most of its work on a small page.
constexpr int64_t PageTokens(bool on_gpu) { return on_gpu ? 256 : 32; }

// A job fits if its tensors take no more than this fraction of a GPU's memory. The rest is left for
// the CUDA context, NCCL's buffers and fragmentation.
inline constexpr double kUsableShareOfGpu = 0.9;

// Returns the default fraction of a device's memory for the KV cache. It is smaller on a CPU, where
// all of a node's workers share the memory. A GPU belongs to one worker.
constexpr double DefaultCacheFraction(bool on_gpu) { return on_gpu ? 0.25 : 0.1; }

}  // namespace rankherd
