#include "worker/memory/weights.h"

#include <c10/util/strides.h>

#include <utility>

namespace rankherd {

BlockParams::BlockParams(const BlockLayout& layout, const at::Tensor& buffer) {
  for (const auto& [id, offset, shape] : layout.parameters) {
    tensors_[static_cast<size_t>(id)] =
        buffer.as_strided(shape, c10::contiguous_strides(shape), buffer.storage_offset() + offset)
            .detach();
  }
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
  for (size_t block = 0; block < weights.layout->blocks.size(); ++block)
    weights.blocks.push_back(at::zeros({weights.layout->HeldElements(block)}, options));
  return weights;
}

Weights Weights::ViewAs(const Partition& partition) const {
  Weights view = *this;
  if (partition == layout->partition) return view;
  view.layout = std::make_shared<WeightLayout>(layout->config, partition, layout->rank);
  for (size_t block = 0; block < blocks.size(); ++block) {
    view.blocks[block] =
        blocks[block].narrow(0, view.layout->HeldOffset(block), view.layout->HeldElements(block));
  }
  return view;
}

}  // namespace rankherd
