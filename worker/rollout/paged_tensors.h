// PagedTensors is a list of tensors that grow together, by pages or by the states of sequences.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "collectives/torch.h"
#include "models/layers/layer_kinds.h"
#include "worker/memory/stable_buffer.h"

namespace rankherd {

class PagedTensors {
 public:
  // Creates tensors that have no memory yet, and may grow to `capacity` pages. `options` has the
  // compute dtype. If `stable` is set, tensors on a GPU come back from Free() with the same
  // addresses and sizes, as CUDA graphs need.
  PagedTensors(std::vector<CacheTensor> shapes, at::TensorOptions options, int64_t capacity,
               bool stable);

  // Grows the tensors to at least `pages` pages, and keeps their contents.
  void Reserve(int64_t pages);
  void Free();

  // Returns an extra page, which takes whatever is to be discarded.
  int32_t spare() const { return static_cast<int32_t>(pages_); }
  // Each tensor is [heads, pages + 1, rows, columns].
  const std::vector<at::Tensor>& tensors() const { return tensors_; }

 private:
  at::ScalarType TypeOf(const CacheTensor& shape) const;

  const std::vector<CacheTensor> shapes_;
  const at::TensorOptions options_;
  const int64_t capacity_;
  int64_t pages_ = 0;
  // The size that stable tensors had before Free().
  int64_t former_pages_ = 0;
  // The memory of each tensor if they are stable, and otherwise empty.
  std::deque<StableBuffer> buffers_;
  std::vector<at::Tensor> tensors_;
};

}  // namespace rankherd
