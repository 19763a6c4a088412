// This file computes a vision tower (the ViT image encoder) on the images that are assigned to one
// rank.
#pragma once

#include <span>

#include "batch/batch_images.h"
#include "models/patch_plan.h"
#include "worker/layers/attention_kernel.h"
#include "worker/layers/rotary.h"
#include "worker/memory/weights.h"

namespace rankherd {

// VisionTower keeps patches and tokens in the order that models/patch_plan.h defines. It must
// outlive the autograd graphs of its results.
class VisionTower {
 public:
  // `images` must not be empty. `options` gives the device and dtype of the weights.
  VisionTower(const VisionConfig& vision, std::span<const wire::Image* const> images,
              at::TensorOptions options);

  // Returns PatchPlan::tokens as a tensor on the device.
  const at::Tensor& token_order() const { return token_order_; }

  // Returns the normalized pixels that the first block takes: [patches, values per patch].
  at::Tensor Patches(const Pixels& pixels) const;

  // Runs one block of the tower, differentiably. A patch merger returns [tokens, the decoder's
  // hidden size], and any other block returns [patches, the tower's hidden size].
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
