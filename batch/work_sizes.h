// The sizes of the pieces in which workers go about their work. Memory estimates follow from them.
#pragma once

#include <cstdint>

namespace rankherd {

// Of the logits that training holds at once.
inline constexpr int64_t kLogitChunkElements = int64_t{1} << 26;

// Gradients of so many blocks may still be on their way while the next one is computed.
inline constexpr int kReductionsInFlight = 2;

// The most that a rank sends, and receives, at once when weights change their layout.
inline constexpr int64_t kBucketBytes = 128 << 20;

// Of one pass over prompts, unless a single prompt is longer.
inline constexpr int kPrefillTokens = 8192;

// Sequences that are decoded together.
inline constexpr int kMaxDecodeRows = 512;

// Entries of a page table that a GPU attends to at once. CUDA allows a launch 65,535.
inline constexpr int64_t kMaxPageVisits = 8192;

// Of a page of the KV cache. CUDA's flash attention takes each page as a problem of its own, and
// wastes most of its work on a small one.
constexpr int64_t PageTokens(bool on_gpu) { return on_gpu ? 256 : 32; }

// A job fits if its tensors take no more than this share of a GPU. The rest goes to CUDA's context,
// NCCL's buffers and gaps between tensors.
inline constexpr double kUsableShareOfGpu = 0.9;

// The KV cache's share of a device. A GPU belongs to one worker, while a node's memory is shared by
// all of them.
constexpr double DefaultCacheFraction(bool on_gpu) { return on_gpu ? 0.25 : 0.1; }

}  // namespace rankherd
