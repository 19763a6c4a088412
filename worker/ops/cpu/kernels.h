// This file declares the fused CPU kernels. There is one table of them for each instruction set and
// dtype.
//
// A kernel runs on one thread, computes in fp32, and accepts any width. Every `void*` points to
// elements of the table's dtype.
#pragma once

#include <cstdint>

namespace rankherd {

// Scratch memory is aligned to this many floats, which is the widest vector of any instruction set.
inline constexpr int64_t kWidestVector = 16;
inline constexpr int64_t kMaxSkinnyRows = 128;
// A float from 0 to 1 uses only this many low bits. Such floats sort in the same order as their bit
// patterns do as integers, so a threshold can be found one bit at a time.
inline constexpr int kProbabilityBits = 30;

// SkinnyMatmul has the arguments of out = x * transpose(weight), where `weight` may be a range of
// rows of a larger matrix.
struct SkinnyMatmul {
  const void* x;       // [rows, depth]
  const void* weight;  // [columns, depth]
  void* out;           // [rows, columns], with `out_stride` between rows
  int64_t rows;
  int64_t columns;
  int64_t depth;
  int64_t out_stride;
  float* scratch;  // [rows + kWidestVector, depth], with both sizes rounded up to kWidestVector
};

// PagedHeads has the arguments of paged attention for one GQA group: the query heads of one
// sequence that share a KV head.
struct PagedHeads {
  const void* queries;  // [heads, dim]
  const void* keys;     // [all pages, page_tokens, dim]
  const void* values;
  void* out;  // [heads, dim]
  const int32_t* pages;
  // The number of valid tokens in each of `pages`.
  const int32_t* lengths;
  int64_t page_count;
  int64_t page_tokens;
  int64_t heads;
  int64_t dim;
  float* scratch;  // [heads, page_count * page_tokens + kWidestVector]
};

// SoftmaxSummary describes the softmax of one row: log p = logit - peak - lse. `peak` is the
// largest logit. It is kept apart from the log-sum-exp so that large logits lose no precision.
struct SoftmaxSummary {
  float peak;
  float lse;
  float entropy;
};

struct CpuKernels {
  void (*matmul)(const SkinnyMatmul& product);
  void (*attend)(const PagedHeads& heads);

  void (*norm)(const void* x, const void* weight, float eps, int64_t width, void* out);
  // Writes RMSNorm's gradient to `x_gradient`, and adds to `weight_gradient`.
  void (*norm_backward)(const void* x, const void* weight, const void* gradient, float eps,
                        int64_t width, void* x_gradient, float* weight_gradient);
  // In both SwiGLU kernels, `gate_up` and its gradient have 2 * `width` elements.
  void (*swiglu)(const void* gate_up, int64_t width, void* out);
  void (*swiglu_backward)(const void* gate_up, const void* gradient, int64_t width, void* out);
  // Applies RoPE to one head. `direction` is 1, or -1 for the inverse rotation that backward needs.
  void (*rotate)(const void* x, const void* cos, const void* sin, float direction, int64_t width,
                 void* out);

  SoftmaxSummary (*summarize)(const float* logits, int64_t width);
  // Replaces each logit by p * (constant + slope * log p).
  void (*weigh)(float* logits, const SoftmaxSummary& summary, float constant, float slope,
                int64_t width);
  // Returns the top-p threshold: the largest value such that the probabilities at or above it sum
  // to at least `mass`. Returns 0 if there is no such value.
  float (*threshold)(const float* probs, double mass, int64_t width);
};

struct InstructionSet {
  CpuKernels fp32;
  CpuKernels bf16;
};

// vectorized.cc defines these tables, and is compiled once for each instruction set.
namespace avx2 {
extern const InstructionSet kKernels;
}
namespace avx512 {
extern const InstructionSet kKernels;
}

}  // namespace rankherd
