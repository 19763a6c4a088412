#include "worker/model/weights.h"

namespace rankherd {

at::Tensor ViewOf(const at::Tensor& buffer, const Extent& extent) {
  return buffer.narrow(0, extent.offset, extent.elements()).view(extent.shape).detach();
}

BlockParams::BlockParams(const BlockLayout& layout, const at::Tensor& buffer) {
  for (const auto& [id, extent] : layout.parameters) {
    tensors_[static_cast<size_t>(id)] = ViewOf(buffer, extent);
  }
}

Weights Weights::Zeros(const ModelConfig& config, at::TensorOptions options) {
  Weights weights = {.config = config, .layout = LayOutWeights(config), .blocks = {}};
  for (const BlockLayout& block : weights.layout)
    weights.blocks.push_back(at::zeros({block.elements}, options));
  return weights;
}

}  // namespace rankherd
