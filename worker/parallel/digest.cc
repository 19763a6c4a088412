#include "worker/parallel/digest.h"

#include <algorithm>

#include "common/random.h"
#include "common/status.h"
#include "rankherd/progress.h"
#include "worker/memory/weights.h"

namespace rankherd {
namespace {

at::Tensor DigestOfSlice(std::span<const at::Tensor> buffers, const Slice& slice) {
  // Elements are summed in chunks, because each is first widened to 8 bytes.
  constexpr int64_t kElementsAtOnce = 1 << 21;
  const Box& box = slice.box;
  const at::Tensor values = ViewOf(buffers, slice);
  const at::Tensor bits = values.view(values.element_size() == 2 ? at::kShort : at::kInt);
  const at::TensorOptions wide = values.options().dtype(at::kLong);

  const at::Tensor by_row = at::empty({box.rows}, wide);
  const at::Tensor by_column = at::zeros({box.columns}, wide);
  const int64_t step = std::max<int64_t>(1, kElementsAtOnce / box.columns);
  for (int64_t row = 0; row < box.rows; row += step) {
    ReportProgress();
    const at::Tensor rows = bits.slice(0, row, row + step).to(at::kLong);
    by_row.slice(0, row, row + step).copy_(rows.sum(1));
    by_column.add_(rows.sum(0));
  }
  const auto weighted = [&](const at::Tensor& sums, int64_t first, uint64_t axis) {
    const auto key =
        static_cast<int64_t>(RandomBits({static_cast<uint64_t>(slice.tensor), axis}) | 1);
    return (sums * at::arange(first + 1, first + 1 + sums.size(0), wide)).sum() * key;
  };
  return weighted(by_row, box.row, 0) + weighted(by_column, box.column, 1);
}

}  // namespace

at::Tensor DigestOf(std::span<const at::Tensor> buffers, std::span<const Slice> slices,
                    at::Device device) {
  at::Tensor sum = at::zeros({}, at::TensorOptions(device).dtype(at::kLong));
  for (const Slice& slice : slices) sum.add_(DigestOfSlice(buffers, slice));
  return sum;
}

absl::Status DamagedInTransit() {
  return ToStatus(
      MakeError(v1::Error::DEVICE_ERROR,
                "the weights that it got have another digest than those that were sent",
                "Data was damaged on the way. Check this node's memory and network, and "
                "those of the policy's nodes."));
}

}  // namespace rankherd
