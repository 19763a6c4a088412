// This file spreads the CPU's own attention kernel over sequences, heads and threads.
#pragma once

#include <optional>
#include <span>

#include "worker/ops/attention.h"

namespace rankherd {

// CpuAttention takes the problems that layers/attention_kernel.h describes.
struct CpuAttention {
  static bool Suits(const at::Tensor& query);

  AttentionOutput Forward(const AttentionInputs& inputs) const;
  // The gradients of the keys and values have one head for each query head.
  AttentionInputs Backward(const AttentionInputs& inputs, const AttentionOutput& attended,
                           const at::Tensor& output_gradient) const;

  std::span<const int32_t> query_bounds;
  std::span<const int32_t> key_bounds;
  bool causal;
  std::optional<int64_t> window;
};

}  // namespace rankherd
