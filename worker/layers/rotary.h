// This file computes rotary position embeddings: RoPE, and M-RoPE if a position has several
// coordinates.
#pragma once

#include "models/model_config.h"
#include "worker/ops/pointwise.h"

namespace rankherd {

// Rotary holds a model's RoPE frequencies on its device.
class Rotary {
 public:
  // `options` gives the device and dtype of the queries that will be rotated.
  Rotary(const Rope& rope, at::TensorOptions options);

  // Returns the cosines and sines for `positions`, which is [coordinates, tokens].
  Rotation At(const at::Tensor& positions) const;

 private:
  const Rope& rope_;
  const at::ScalarType type_;
  const at::Tensor frequencies_;
};

}  // namespace rankherd
