// This file chooses between ATen and rankherd's own kernels, and spreads a CPU kernel over a
// tensor's rows and over threads.
//
// Each operation in this folder takes whole tensors, and has up to three implementations: a kernel
// in gpu/, a kernel in cpu/, and ATen, which runs if neither applies. One test checks all three.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "collectives/torch.h"
#include "worker/ops/cpu/kernels.h"

namespace rankherd {

namespace gpu {
struct Launcher;
}

struct Processor {
  // The kernels for this CPU. If this is null, ATen runs every operation. LibTorch's environment
  // variable ATEN_CPU_CAPABILITY can select a lower instruction set.
  const InstructionSet* instructions = nullptr;
  bool has_bf16 = false;
  // Whether fp32 matmuls should use rankherd's own kernel. ATen uses MKL for them, which runs its
  // fastest code only on Intel's processors.
  bool prefers_own_matmul = false;
  // This launches the GPU kernels. It is null unless UseDevice() has found them to agree with ATen.
  const gpu::Launcher* gpu_kernels = nullptr;
};

// Returns the features of this process's CPU and GPU.
Processor& ThisProcessor();

// Returns the CPU kernels for the dtype of `tensor`, or null if ATen has to handle the tensor.
const CpuKernels* CpuKernelsFor(const at::Tensor& tensor);

// Returns whether the kernels in gpu/ can take `tensor`.
bool SuitsGpuKernels(const at::Tensor& tensor);

// TensorRows gives pointers to the rows along the last axis of a CPU tensor. The tensor has at most
// three axes, and must outlive this object.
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

// Calls `visit(first, end)` on ranges that cover [0, count), using as many of LibTorch's threads as
// the work justifies. `cost` is roughly the number of elements that one item reads.
void InParallel(int64_t count, int64_t cost, absl::FunctionRef<void(int64_t, int64_t)> visit);

// Calls `visit` for each task in [0, count). Each thread takes the next task when it is free, which
// suits tasks of uneven cost.
void ForEachTask(int64_t count, absl::FunctionRef<void(int64_t)> visit);

template <class Visitor>
void ForEachRow(const TensorRows& rows, Visitor visit) {
  InParallel(rows.count(), rows.width(), [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) visit(row);
  });
}

// ThreadScratch gives each thread of an InParallel() call its own buffer of `floats` floats.
class ThreadScratch {
 public:
  explicit ThreadScratch(int64_t floats);
  float* own() const;

 private:
  const at::Tensor floats_;
};

}  // namespace rankherd
