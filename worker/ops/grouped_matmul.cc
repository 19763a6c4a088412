#include "worker/ops/grouped_matmul.h"

#include <algorithm>

#include "worker/ops/dispatch.h"

#if RANKHERD_WITH_CUDA
#include <c10/cuda/CUDAException.h>
#include <cuda_runtime_api.h>
#endif

namespace rankherd {
namespace {

// On other GPUs, at::_grouped_mm copies the runs' ends to the host in every call.
bool DeviceHasGroupedGemm([[maybe_unused]] at::Device device) {
#if RANKHERD_WITH_CUDA
  if (device.is_cuda()) {
    int major = 0;
    C10_CUDA_CHECK(
        cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device.index()));
    return major == 9 || major == 10;
  }
#endif
  return true;
}

bool SuitsGroupedGemm(const at::Tensor& x, const at::Tensor& matrices) {
  return HasGroupedGemm(x, {matrices.size(1), matrices.size(2)}) && x.numel() > 0 &&
         matrices.size(0) <= kMaxGroupedRuns;
}

// Calls `visit` for each run that is not empty, with the run's rows of `x` and `y`, and its matrix.
void ForEachRun(
    const Runs& runs, const at::Tensor& x, const at::Tensor& y, const at::Tensor& matrices,
    absl::FunctionRef<void(const at::Tensor&, const at::Tensor&, const at::Tensor&)> visit) {
  const std::vector<int64_t>& lengths = runs.lengths();
  int64_t first = 0;
  for (int64_t run = 0; run < runs.count(); first += lengths[run++]) {
    if (lengths[run] > 0)
      visit(x.narrow(0, first, lengths[run]), y.narrow(0, first, lengths[run]), matrices[run]);
  }
}

// x: [rows, in]; matrices: [runs, in, out]
at::Tensor GroupedMatmul(const at::Tensor& x, const at::Tensor& matrices, const Runs& runs) {
  if (SuitsGroupedGemm(x, matrices))
    return runs.ClearUnusedRows(at::_grouped_mm(x.contiguous(), matrices, runs.ends()));
  const at::Tensor product = at::empty({x.size(0), matrices.size(2)}, x.options());
  ForEachRun(runs, x, product, matrices,
             [](const at::Tensor& from, const at::Tensor& to, const at::Tensor& matrix) {
               to.copy_(Matmul(from, matrix));
             });
  return runs.ClearUnusedRows(product);
}

void AddGroupedGradient(const at::Tensor& sums, const at::Tensor& gradient, const at::Tensor& x,
                        const Runs& runs) {
  if (SuitsGroupedGemm(x, sums)) {
    sums.add_(runs.ClearEmptyRuns(
        at::_grouped_mm(gradient.contiguous().t(), x.contiguous(), runs.ends())));
    return;
  }
  ForEachRun(runs, gradient, x, sums,
             [](const at::Tensor& of_output, const at::Tensor& input, const at::Tensor& sum) {
               AddMatmul(sum, of_output.t(), input);
             });
}

}  // namespace

bool HasGroupedGemm(const at::Tensor& like, std::initializer_list<int64_t> sizes) {
  return CpuKernelsFor(like) == nullptr && like.scalar_type() == at::kBFloat16 &&
         std::ranges::all_of(sizes, [](int64_t size) { return size % 8 == 0; }) &&
         DeviceHasGroupedGemm(like.device());
}

Runs::Runs(const at::Tensor& lengths, std::optional<int64_t> rows)
    : ends_(lengths.cumsum(0, at::kInt)), on_device_(lengths) {
  if (rows) is_unused_ = (at::arange(*rows, ends_.options()) >= ends_[-1]).unsqueeze(1);
}

const std::vector<int64_t>& Runs::lengths() const {
  if (lengths_->empty()) {
    const at::Tensor ends = ends_.cpu();
    const int32_t* end = ends.const_data_ptr<int32_t>();
    for (int64_t run = 0; run < count(); ++run)
      lengths_->push_back(end[run] - (run == 0 ? 0 : end[run - 1]));
  }
  return *lengths_;
}

at::Tensor Runs::ClearUnusedRows(const at::Tensor& rows) const {
  return is_unused_.defined() ? rows.masked_fill_(is_unused_, 0) : rows;
}

at::Tensor Runs::ClearEmptyRuns(const at::Tensor& matrices) const {
  return matrices.masked_fill_(on_device_.eq(0).view({-1, 1, 1}), 0);
}

at::Tensor GroupedLinear(const Operand& x, const at::Tensor& weights, const Runs& runs) {
  const at::Tensor matrices = Detached(weights).unflatten(0, {runs.count(), -1});
  const auto pullback = [recompute = x.recompute, weights, matrices,
                         runs](const at::Tensor& gradient) {
    if (weights.requires_grad())
      AddGroupedGradient(weights.grad().view(matrices.sizes()), gradient, recompute(), runs);
    return std::vector{GroupedMatmul(gradient, matrices, runs), at::Tensor()};
  };
  return WithPullback(GroupedMatmul(Detached(x.value), matrices.mT(), runs), {x.value, weights},
                      pullback);
}

}  // namespace rankherd
