#include "worker/rollout/paged_tensors.h"

#include <algorithm>
#include <array>
#include <utility>

#include "rankherd/progress.h"
#include "worker/memory/device.h"

namespace rankherd {

PagedTensors::PagedTensors(std::vector<CacheTensor> shapes, at::TensorOptions options,
                           int64_t capacity, bool stable)
    : shapes_(std::move(shapes)), options_(options), capacity_(capacity), tensors_(shapes_.size()) {
  if (!stable || !options.device().is_cuda()) return;
  for (const CacheTensor& shape : shapes_) {
    const auto bytes = static_cast<int64_t>(c10::elementSize(TypeOf(shape)));
    buffers_.emplace_back(options.device(),
                          shape.heads * (capacity + 1) * shape.rows * shape.columns * bytes);
  }
}

at::ScalarType PagedTensors::TypeOf(const CacheTensor& shape) const {
  if (shape.type == CacheTensor::Type::kCompute) return options_.dtype().toScalarType();
  return shape.type == CacheTensor::Type::kFloat32 ? at::kFloat : at::kShort;
}

// Each tensor is a separate allocation, so that it fits into the blocks of memory that training's
// activations have freed, and so that growing copies one of them at a time.
void PagedTensors::Reserve(int64_t pages) {
  if (pages <= pages_) return;
  const bool stable = !buffers_.empty();
  // Stable tensors take a margin, because each new size makes the graphs be captured again.
  if (stable) pages = pages <= former_pages_ ? former_pages_ : pages + pages / 8;
  pages = std::min(capacity_, std::max(pages, pages_ + pages_ / 4));
  if (stable) ReleaseFreedMemory(options_.device());

  for (size_t i = 0; i < tensors_.size(); ++i) {
    const CacheTensor& shape = shapes_[i];
    const std::array sizes = {shape.heads, pages + 1, shape.rows, shape.columns};
    at::Tensor old = pages_ > 0 ? tensors_[i].narrow(1, 0, pages_) : at::Tensor();
    if (stable && old.defined()) old = old.clone();
    tensors_[i] = stable ? buffers_[i].Allocate(sizes, TypeOf(shape))
                         : at::empty(sizes, options_.dtype(TypeOf(shape)));
    if (old.defined()) tensors_[i].narrow(1, 0, pages_).copy_(old);
    ReportProgress();
  }
  former_pages_ = pages_ = pages;
}

void PagedTensors::Free() {
  for (at::Tensor& tensor : tensors_) tensor.reset();
  for (StableBuffer& buffer : buffers_) buffer.Free();
  pages_ = 0;
}

}  // namespace rankherd
