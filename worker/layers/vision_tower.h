// The arithmetic of a vision tower, on some images that one rank has to itself.
#pragma once

#include <span>

#include "batch/batch_images.h"
#include "models/patch_plan.h"
#include "worker/layers/attention_kernel.h"
#include "worker/layers/rotary.h"
#include "worker/memory/weights.h"

namespace rankherd {

// Patches and tokens are in the order of models/patch_plan.h. It must outlive its results' graphs.
class VisionTower {
 public:
  // There is at least one image. `options` are those of the weights.
  VisionTower(const VisionConfig& vision, std::span<const wire::Image* const> images,
              at::TensorOptions options);

  // See PatchPlan::tokens.
  const at::Tensor& token_order() const { return token_order_; }

  // The input of the first block: [patches, values of a patch].
  at::Tensor Patches(const Pixels& pixels) const;

  // Differentiable. A merger gives [tokens, the decoder's hidden], and the others [patches,
  // hidden].
  at::Tensor Run(const BlockLayout& block, const BlockParams& params, const at::Tensor& x) const;

 private:
  Operand Norm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) const;
  at::Tensor EmbedPatches(const BlockParams& params, const at::Tensor& patches) const;
  at::Tensor SelfAttention(int64_t layer, const BlockParams& params, const at::Tensor& x) const;
  at::Tensor Mlp(const BlockParams& params, const at::Tensor& x) const;
  at::Tensor Merge(const BlockParams& params, const at::Tensor& x) const;

  const VisionConfig& vision_;
  const std::vector<const wire::Image*> images_;
  const at::TensorOptions options_;
  const PatchPlan plan_;
  const at::Tensor token_order_;
  const Rotation rotation_;
  const AttentionKernel within_images_;
  const AttentionKernel within_windows_;
};

}  // namespace rankherd
