#include "worker/layers/rotary.h"

#include "worker/ops/to_tensor.h"

namespace rankherd {

Rotary::Rotary(const Rope& rope, at::TensorOptions options)
    : rope_(rope),
      type_(options.dtype().toScalarType()),
      frequencies_(ToTensor(rope.frequencies, options.dtype(at::kFloat))) {}

Rotation Rotary::At(const at::Tensor& positions) const {
  at::Tensor by_pair = positions.t().to(at::kFloat);  // [tokens, 1 or pairs]
  if (positions.size(0) > 1)
    by_pair = by_pair.index_select(1, ToIndex(rope_.axes, positions.device()));
  const at::Tensor angles = (by_pair * frequencies_).contiguous().unsqueeze(1);
  const at::Tensor cos = angles.cos() * rope_.attention_factor;
  const at::Tensor sin = angles.sin() * rope_.attention_factor;
  return {at::cat({cos, cos}, -1).to(type_), at::cat({-sin, sin}, -1).to(type_)};
}

}  // namespace rankherd
