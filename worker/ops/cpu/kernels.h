// The CPU's fused kernels, as a table for each instruction set and type of element.
//
// A kernel works on one thread, computes in fp32, and takes any width. `void*` points to elements
// of the table's type.
#pragma once

#include <cstdint>

namespace rankherd {

// Scratch memory is aligned to this many floats, which no instruction set's vectors exceed.
inline constexpr int64_t kWidestVector = 16;
inline constexpr int64_t kMaxSkinnyRows = 128;
// Floats from 0 to 1 have only so many bits, and are in the order of the integers that those spell.
inline constexpr int kProbabilityBits = 30;

// out = x * transposed weight, for some of the weight's rows.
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

// The query heads of one sequence that share a KV head.
struct PagedHeads {
  const void* queries;  // [heads, dim]
  const void* keys;     // [all pages, page_tokens, dim]
  const void* values;
  void* out;  // As the queries.
  const int32_t* pages;
  // How many tokens of each of `pages` count.
  const int32_t* lengths;
  int64_t page_count;
  int64_t page_tokens;
  int64_t heads;
  int64_t dim;
  float* scratch;  // [heads, page_count * page_tokens + kWidestVector]
};

// log p = logit - peak - lse. They are apart so that large logits cost no digits.
struct SoftmaxSummary {
  float peak;
  float lse;
  float entropy;
};

struct CpuKernels {
  void (*multiply)(const SkinnyMatmul& product);
  void (*attend)(const PagedHeads& heads);

  void (*norm)(const void* x, const void* weight, float eps, int64_t width, void* out);
  // Adds to `weight_gradient`.
  void (*norm_backward)(const void* x, const void* weight, const void* gradient, float eps,
                        int64_t width, void* x_gradient, float* weight_gradient);
  // `gate_up` and its gradient are twice as wide.
  void (*swiglu)(const void* gate_up, int64_t width, void* out);
  void (*swiglu_backward)(const void* gate_up, const void* gradient, int64_t width, void* out);
  // `direction` is 1, or -1 to turn back.
  void (*rotate)(const void* x, const void* cos, const void* sin, float direction, int64_t width,
                 void* out);

  SoftmaxSummary (*summarize)(const float* logits, int64_t width);
  // Replaces each logit by p * (constant + slope * log p).
  void (*weigh)(float* logits, const SoftmaxSummary& summary, float constant, float slope,
                int64_t width);
  // The largest probability such that those which reach it add up to `mass`, or else 0.
  float (*threshold)(const float* probs, double mass, int64_t width);
};

struct InstructionSet {
  CpuKernels fp32;
  CpuKernels bf16;
};

// vectorized.cc is compiled once for each.
namespace avx2 {
extern const InstructionSet kKernels;
}
namespace avx512 {
extern const InstructionSet kKernels;
}

}  // namespace rankherd
