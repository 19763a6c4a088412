// This file computes a gated delta net over whole segments, for training and prefill.
//
// It uses the chunked form of the recurrence (arXiv 2406.06484 and 2412.06464), in which nearly all
// arithmetic is batched matmuls in fp32. batch/scan_plan.h says how the chunks are ordered.
#pragma once

#include <vector>

#include "batch/scan_plan.h"
#include "worker/ops/delta_inputs.h"

namespace rankherd {

// A DeltaScan is built once for a pass, and then serves every layer. Both methods return [rows, key
// heads, group * value_dim].
class DeltaScan {
 public:
  DeltaScan(const ScanPlan& plan, at::Device device);

  // Starts the segments without a parent from zeros. It is differentiable, so a parent's final
  // state collects the gradients of all its children. Backward computes the scan again, and so
  // needs only the inputs. This object must outlive the result's autograd graph.
  at::Tensor operator()(const DeltaInputs& inputs) const;

  // Starts segment i from the state in `slots[i]`, and leaves its final state there. No segment may
  // have a parent.
  at::Tensor Continue(const DeltaInputs& inputs, const CachedState& cache,
                      const at::Tensor& slots) const;

 private:
  struct Wave {
    at::Tensor sources;
    std::vector<int64_t> steps;
  };
  struct Scanned {
    at::Tensor output;
    // The final states of the first wave, in its order: [segments, value heads, key_dim,
    // value_dim].
    at::Tensor states;
  };

  // `inputs.tokens` includes the rows of history. `states` has the initial states of the segments
  // without a parent, and is undefined if those are zero.
  Scanned Scan(const DeltaInputs& inputs, const at::Tensor& states) const;
  at::Tensor FromZeros(DeltaInputs inputs) const;
  // Returns the first head of each range of heads that is computed together, and then their end.
  std::vector<int64_t> HeadBounds(const DeltaInputs& inputs) const;

  const int64_t history_;
  const at::Tensor rows_;
  const at::Tensor is_token_;  // [chunks, chunk tokens, 1, 1]
  const at::Tensor places_;
  const at::Tensor last_rows_;
  std::vector<Wave> waves_;
  // Each mask is [chunk tokens, chunk tokens]. Mask i selects the lower left quarters of the blocks
  // of 2^(i + 1) rows on the diagonal.
  std::vector<at::Tensor> quarters_;
};

}  // namespace rankherd
