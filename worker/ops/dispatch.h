// Which code an operation runs as, and how a CPU kernel is spread over a tensor and over threads.
//
// Each operation in this folder is written twice: in ATen, which is what a GPU runs, and as a CPU
// kernel. Tests hold the two against each other.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "collectives/torch.h"
#include "worker/ops/cpu/kernels.h"

namespace rankherd {

struct Processor {
  // Null leaves all to ATen. LibTorch's ATEN_CPU_CAPABILITY lowers it.
  const InstructionSet* instructions = nullptr;
  bool has_bf16 = false;
  // MKL, which ATen uses for fp32, keeps its fastest code for Intel's processors.
  bool prefers_onednn = false;
};

// Only tests change it.
Processor& ThisProcessor();

// Null where `tensor` is for ATen.
const CpuKernels* CpuKernelsFor(const at::Tensor& tensor);

// The rows along the last axis of a CPU tensor with up to three axes, which must outlive this.
class TensorRows {
 public:
  explicit TensorRows(const at::Tensor& tensor);

  int64_t count() const { return count_; }
  int64_t width() const { return width_; }
  void* operator[](int64_t row) const {
    return data_ + row / inner_rows_ * outer_bytes_ + row % inner_rows_ * inner_bytes_;
  }

 private:
  std::byte* const data_;
  const int64_t width_;
  const int64_t count_;
  const int64_t inner_rows_;
  const int64_t outer_bytes_;
  const int64_t inner_bytes_;
};

// Calls `visit(first, end)` on stretches of [0, count), on as many of LibTorch's threads as pay
// off. `cost` is about that of an item in elements read.
void InParallel(int64_t count, int64_t cost, absl::FunctionRef<void(int64_t, int64_t)> visit);

template <class Lease>
void ForEachRow(const TensorRows& rows, Lease visit) {
  InParallel(rows.count(), rows.width(), [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) visit(row);
  });
}

// So many floats for each thread of an InParallel().
class ThreadScratch {
 public:
  explicit ThreadScratch(int64_t floats);
  float* own() const;

 private:
  const at::Tensor floats_;
};

}  // namespace rankherd
