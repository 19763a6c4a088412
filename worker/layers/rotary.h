// Rotary positions, with one coordinate or several.
#pragma once

#include "models/model_config.h"
#include "worker/ops/pointwise.h"

namespace rankherd {

// A model's rotary frequencies, on its device.
class Rotary {
 public:
  // `options` are those of the queries.
  Rotary(const Rope& rope, at::TensorOptions options);

  // positions: [coordinates, tokens]
  Rotation At(const at::Tensor& positions) const;

 private:
  const Rope& rope_;
  const at::ScalarType type_;
  const at::Tensor frequencies_;
};

}  // namespace rankherd
