// This file multiplies runs of rows, each by its own matrix, as the experts of a layer need.
#pragma once

#include <initializer_list>
#include <memory>
#include <vector>

#include "worker/ops/matmul.h"

namespace rankherd {

// PyTorch's grouped GEMM takes at most this many runs.
inline constexpr int64_t kMaxGroupedRuns = 1023;

// Returns whether one grouped GEMM can multiply all runs, if the matrices' sides are among `sizes`.
// The host then never needs the runs' lengths. PyTorch has that kernel for bf16 on Hopper and
// data-centre Blackwell GPUs, and it needs rows that are aligned to 16 bytes.
bool HasGroupedGemm(const at::Tensor& like, std::initializer_list<int64_t> sizes);

// Runs divides the first rows of a matrix into consecutive ranges, any of which may be empty.
class Runs {
 public:
  // `lengths` is on the matrix's device. If the runs may not cover the matrix, `rows` gives its
  // number of rows.
  explicit Runs(const at::Tensor& lengths, std::optional<int64_t> rows = {});
  // This is for a caller that has already copied `lengths` to the host.
  Runs(const at::Tensor& lengths, std::vector<int64_t> on_host) : Runs(lengths) {
    *lengths_ = std::move(on_host);
  }

  int64_t count() const { return ends_.size(0); }
  const at::Tensor& ends() const { return ends_; }
  // The first call makes the host wait for the device, unless the lengths were given.
  const std::vector<int64_t>& lengths() const;

  // These two clear what a grouped GEMM leaves unwritten: the rows after the last run, and the
  // matrices of empty runs.
  at::Tensor ClearUnusedRows(const at::Tensor& rows) const;
  at::Tensor ClearEmptyRuns(const at::Tensor& matrices) const;

 private:
  at::Tensor ends_;
  at::Tensor on_device_;
  at::Tensor is_unused_;
  std::shared_ptr<std::vector<int64_t>> lengths_ = std::make_shared<std::vector<int64_t>>();
};

// Multiplies each run of the rows of `x` by its own matrix. Rows after the last run give zeros.
// Gradients work as in Linear(), except that a grouped GEMM rounds each call's term of the weights'
// gradient to bf16. weights: [runs * out, in]
at::Tensor GroupedLinear(const Operand& x, const at::Tensor& weights, const Runs& runs);

}  // namespace rankherd
