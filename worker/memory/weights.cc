#include "worker/memory/weights.h"

#include <c10/util/strides.h>

#include <algorithm>
#include <utility>

namespace rankherd {

void BlockParams::Add(const BlockLayout& layout, const at::Tensor& buffer) {
  adapted_ = layout.adapted;
  for (const auto& [id, offset, shape] : layout.parameters) {
    tensors_[static_cast<size_t>(id)] =
        buffer.as_strided(shape, c10::contiguous_strides(shape), buffer.storage_offset() + offset)
            .detach();
  }
}

Adapter BlockParams::AdapterOf(Param weight) const {
  const auto found = std::ranges::find(adapted_, weight, &BlockLayout::Adapted::weight);
  if (found == adapted_.end()) return {};
  const auto [a, b] = FactorsOf(weight);
  return {(*this)[a], (*this)[b], found->outputs, found->scale};
}

at::Tensor ViewOf(std::span<const at::Tensor> buffers, const Slice& slice) {
  const at::Tensor& buffer = buffers[slice.buffer];
  return buffer.as_strided({slice.box.rows, slice.box.columns}, {slice.stride, 1},
                           buffer.storage_offset() + slice.offset);
}

void FreeStorage(const at::Tensor& buffer) {
  if (buffer.numel() > 0) buffer.storage().unsafeGetStorageImpl()->reset();
}

void AllocateStorage(const at::Tensor& buffer) {
  if (buffer.numel() == 0) return;
  buffer.storage().set_data_ptr_noswap(buffer.storage().allocator()->allocate(buffer.nbytes()));
  buffer.storage().set_nbytes(buffer.nbytes());
}

Weights Weights::Zeros(WeightLayout layout, at::TensorOptions options) {
  Weights weights = {.layout = std::make_shared<WeightLayout>(std::move(layout)), .blocks = {}};
  for (size_t block = 0; block < weights.layout->blocks.size(); ++block) {
    const bool is_constant = weights.layout->blocks[block].is_constant;
    weights.blocks.push_back(at::zeros({weights.layout->HeldElements(block)},
                                       is_constant ? options.dtype(at::kFloat) : options));
  }
  return weights;
}

Weights Weights::ViewAs(const Partition& partition) const {
  Weights view = *this;
  if (partition == layout->partition) return view;
  view.layout = std::make_shared<WeightLayout>(layout->config, partition, layout->rank);
  for (size_t block = 0; block < blocks.size(); ++block) {
    view.blocks[block] =
        blocks[block].narrow(0, layout->Divides(block) ? 0 : view.layout->HeldOffset(block),
                             view.layout->HeldElements(block));
  }
  return view;
}

Weights Weights::WithoutAdapters() const {
  ModelConfig config = layout->config;
  config.lora.reset();
  Weights view = *this;
  view.layout = std::make_shared<WeightLayout>(std::move(config), layout->partition, layout->rank);
  view.blocks.resize(view.layout->blocks.size());
  return view;
}

BlockParams Weights::Block(size_t index, const at::Tensor& whole) const {
  BlockParams params(layout->blocks[index], whole);
  const BlockLayout& own = layout->blocks[index];
  for (const std::optional<size_t>& other : {own.constants, own.adapters}) {
    if (other) params.Add(layout->blocks[*other], blocks[*other]);
  }
  return params;
}

}  // namespace rankherd
