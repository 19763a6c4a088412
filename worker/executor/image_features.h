// Takes a micro-batch's images through the vision tower, and into one rank's stream.
//
// The context and tensor-parallel ranks divide the images, and add up a table of all their tokens'
// features, from which each takes the rows that its stream has. So an image may lie across shares
// in any way. A rank with no image still goes through the tower's blocks, with nothing in them,
// since its replicas may gather their weights and sum their gradients.
#pragma once

#include <cstddef>
#include <optional>

#include "absl/functional/function_ref.h"
#include "worker/layers/vision_tower.h"
#include "worker/parallel/device_mesh.h"

namespace rankherd {

// For a model with no tower, all of it does nothing.
class ImageFeatures {
 public:
  // One of the tower's blocks, forward or backward. An undefined tensor gives an undefined one.
  using Step = absl::FunctionRef<at::Tensor(size_t block, const at::Tensor&)>;

  // `share` is this rank's of `batch`. All but `share` must outlive it.
  ImageFeatures(const Weights& weights, const DeviceMesh& mesh, const wire::MicroBatch& batch,
                const wire::MicroBatch& share);

  // What `forward` is to compute.
  at::Tensor RunBlock(size_t block, const BlockParams& params, const at::Tensor& x) const;

  // These four are for the first stage. Embed() overwrites the rows of image tokens.
  void Encode(const Pixels& pixels, Step forward);
  void Embed(const at::Tensor& stream) const;
  // Returns the gradient of the embedded tokens.
  at::Tensor EmbedBackward(const at::Tensor& of_stream);
  void EncodeBackward(Step backward);

  // Adds the deep features, if any are due after `block`.
  at::Tensor After(const BlockLayout& block, const at::Tensor& stream) const;
  void AfterBackward(const BlockLayout& block, const at::Tensor& of_stream);

  // Whether `stage` or a later one has deep features to add, so that these two must travel with the
  // stream and its gradient. Both are [levels, image tokens in the stream, hidden].
  bool Reach(int stage) const;
  const at::Tensor& values() const { return values_; }
  const at::Tensor& gradient();

 private:
  // 0 if there is none.
  int64_t LevelAfter(const BlockLayout& block) const;
  at::Tensor NewTable() const;

  const WeightLayout& layout_;
  const DeviceMesh& mesh_;
  // Of the whole micro-batch.
  int64_t image_tokens_ = 0;
  // Absent unless this rank encodes an image.
  std::optional<VisionTower> tower_;
  // The table's row for each of the tower's tokens.
  at::Tensor encoded_rows_;
  // For each image token in the stream: its row there, and in the table.
  at::Tensor stream_rows_;
  at::Tensor table_rows_;
  at::Tensor values_;
  at::Tensor gradient_;
};

}  // namespace rankherd
