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
inline constexpr int64_t kWidestPanel = 4 * kWidestVector;
inline constexpr int64_t kMaxSkinnyRows = 128;
// A skinny matmul wastes no work on a multiple of this many columns.
inline constexpr int64_t kSkinnyColumns = 48;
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
  float* scratch;  // [rows + kSkinnyColumns, depth], with both sizes rounded up to kWidestVector
};

// BlockedMatmul sums at most this many terms in registers, and packs at most this many floats of
// its right operand at a time. The rows of a copied left operand are this far apart, which is an
// odd number of cache lines.
inline constexpr int64_t kMatmulDepth = 640;
inline constexpr int64_t kMatmulBlockFloats = 144 << 10;
inline constexpr int64_t kMatmulLeftStride = kMatmulDepth + kWidestVector;

struct StridedMatrix {
  // Returns the part of the matrix that starts at this element.
  [[gnu::always_inline]] StridedMatrix From(int64_t row, int64_t column) const {
    return {data + (is_transposed ? column * stride + row : row * stride + column), stride,
            is_transposed};
  }

  const float* data;
  // The distance between rows, or between columns if the matrix is a transposed view.
  int64_t stride;
  bool is_transposed;
};

// BlockedMatmul has the arguments of out = left * right, or of out += left * right.
struct BlockedMatmul {
  StridedMatrix left;   // [rows, depth]
  StridedMatrix right;  // [depth, columns]
  float* out;           // [rows, columns], with `out_stride` between rows
  int64_t rows;
  int64_t columns;
  int64_t depth;
  int64_t out_stride;
  bool adds;
  // This has kMatmulBlockFloats floats, and kMatmulLeftStride more for each row if `left` is
  // transposed.
  float* scratch;
};

// Attention holds the scores of at most this many queries.
inline constexpr int64_t kAttentionRows = 48;

// AttentionHead has the arguments of fp32 attention for one head of one sequence. The queries of a
// causal head are its last keys, and each sees at most `window` keys, up to its own.
struct AttentionHead {
  struct Rows {
    [[gnu::always_inline]] float* Row(int64_t index) const { return data + index * stride; }

    float* data = nullptr;
    int64_t stride = 0;
  };

  [[gnu::always_inline]] static constexpr int64_t Padded(int64_t size) {
    return (size + kWidestPanel - 1) / kWidestPanel * kWidestPanel;
  }
  static constexpr int64_t ScratchFloats(int64_t keys, int64_t dim) {
    return (3 * Padded(keys) + kAttentionRows) * Padded(dim) +
           2 * kAttentionRows * (Padded(keys) + kWidestVector);
  }

  int64_t queries;
  int64_t keys;
  int64_t dim;
  bool causal;
  int64_t window;
  float* scratch;
  Rows query;
  Rows key;
  Rows value;
  // Forward writes these two, and backward reads them.
  Rows output;
  Rows lse;
  // Only backward uses the gradients. It reads the first, and writes the others.
  Rows of_output = {};
  Rows of_query = {};
  Rows of_key = {};
  Rows of_value = {};
};

// PagedHeads has the arguments of paged attention for one GQA group: the query heads of one
// sequence that share a KV head.
struct PagedHeads {
  const void* queries;  // [heads, dim]
  const void* keys;     // [slots, dim]
  const void* values;
  void* out;  // [heads, dim]
  // The first slot to read in each page, and the number of slots.
  const int32_t* starts;
  const int32_t* lengths;
  int64_t page_count;
  int64_t page_tokens;
  int64_t heads;
  int64_t dim;
  float* scratch;  // [heads, page_count * page_tokens + kWidestVector]
};

// DeltaHead has the arguments of one token's step in one head of a gated delta net.
struct DeltaHead {
  float* state;  // [key_dim, value_dim]
  const float* query;
  const float* key;
  const float* value;
  float beta;
  float decay;
  int64_t key_dim;
  int64_t value_dim;
  float* out;      // [value_dim]
  float* scratch;  // [value_dim]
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
  void (*matmul_in_blocks)(const BlockedMatmul& product);
  void (*attend)(const PagedHeads& heads);
  void (*attend_forward)(const AttentionHead& head);
  void (*attend_backward)(const AttentionHead& head);
  void (*delta_step)(const DeltaHead& head);

  // RMSNorm multiplies by `weight` plus `offset`.
  void (*norm)(const void* x, const void* weight, float eps, float offset, int64_t width,
               void* out);
  // Writes RMSNorm's gradient to `x_gradient`, and adds to `weight_gradient`.
  void (*norm_backward)(const void* x, const void* weight, const void* gradient, float eps,
                        float offset, int64_t width, void* x_gradient, float* weight_gradient);
  // In the kernels of SwiGLU and GeGLU, `gate_up` and its gradient have 2 * `width` elements.
  void (*swiglu)(const void* gate_up, int64_t width, void* out);
  void (*swiglu_backward)(const void* gate_up, const void* gradient, int64_t width, void* out);
  void (*geglu)(const void* gate_up, int64_t width, void* out);
  void (*geglu_backward)(const void* gate_up, const void* gradient, int64_t width, void* out);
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
