// ImageFeatures runs a micro-batch's images through the vision tower, and puts the resulting
// features into one rank's hidden states.
//
// The images are divided among the context-parallel and tensor-parallel ranks. Those ranks
// all-reduce a table of every image token's features, and each takes the rows for the tokens that
// it holds. So an image's tokens may be split across ranks in any way. A rank with no image still
// steps through the tower's blocks with an undefined input, because its data-parallel replicas may
// need it to gather weights and reduce gradients.
#pragma once

#include <cstddef>
#include <optional>

#include "absl/functional/function_ref.h"
#include "worker/layers/vision_tower.h"
#include "worker/parallel/device_mesh.h"

namespace rankherd {

// If the model has no vision tower, every method is a no-op.
class ImageFeatures {
 public:
  // A Step runs one block of the tower, forward or backward. Given an undefined tensor, it returns
  // an undefined tensor.
  using Step = absl::FunctionRef<at::Tensor(size_t block, const at::Tensor&)>;

  // `share` is this rank's share of `batch`. Every argument but `share` must outlive this object.
  ImageFeatures(const Weights& weights, const DeviceMesh& mesh, const wire::MicroBatch& batch,
                const wire::MicroBatch& share);

  // Computes one block of the tower. The `forward` callback of Encode() should call this.
  at::Tensor RunBlock(size_t block, const BlockParams& params, const at::Tensor& x) const;

  // Only the first pipeline stage calls the next four methods. Encode() runs the tower, and Embed()
  // overwrites the embeddings of image tokens with the tower's features.
  void Encode(const Pixels& pixels, Step forward);
  void Embed(const at::Tensor& hidden) const;
  // Records the gradient of the image features, and returns the gradient for the token embedding,
  // which is zero at image tokens.
  at::Tensor EmbedBackward(const at::Tensor& hidden_gradient);
  void EncodeBackward(Step backward);

  // Returns `hidden` plus the DeepStack features that belong after `block`, if there are any. Those
  // come from intermediate layers of the tower, and are added after the decoder's first layers.
  at::Tensor AddDeepStack(const BlockLayout& block, const at::Tensor& hidden) const;
  void AddDeepStackBackward(const BlockLayout& block, const at::Tensor& hidden_gradient);

  // Returns whether `stage` or a later stage has DeepStack features to add. If so, values() and
  // gradient() must be sent between stages along with the hidden states and their gradient. Both
  // are [levels, this rank's image tokens, hidden].
  bool NeededFrom(int stage) const;
  const at::Tensor& values() const { return values_; }
  const at::Tensor& gradient();

 private:
  // Returns the level of features to add after `block`, or 0 if there is none.
  int64_t LevelAfter(const BlockLayout& block) const;
  at::Tensor NewTable() const;

  const WeightLayout& layout_;
  const DeviceMesh& mesh_;
  // The number of image tokens in the whole micro-batch.
  int64_t image_tokens_ = 0;
  // The tower is absent unless this rank encodes an image.
  std::optional<VisionTower> tower_;
  // For each token that this rank's tower outputs, its row in the table of features.
  at::Tensor encoded_rows_;
  // For each image token that this rank holds, its row in the hidden states and in the table.
  at::Tensor hidden_rows_;
  at::Tensor table_rows_;
  at::Tensor values_;
  at::Tensor gradient_;
};

}  // namespace rankherd
