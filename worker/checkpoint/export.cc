#include "worker/checkpoint/export.h"

#include "worker/parallel/resharder.h"

namespace rankherd {

absl::StatusOr<fs::path> ExportModel(const Weights& weights, const ProcessGroup& ranks,
                                     at::Device device, const fs::path& source,
                                     const fs::path& target, ExportOptions export_options) {
  const ShardMap holdings(weights.layout->config, weights.layout->partition);
  const at::TensorOptions options = weights.options().device(device);
  at::Tensor values;
  const auto gather = [&](const Bucket& bucket) {
    const auto wanted = [&](int rank) { return rank == 0 ? bucket : Bucket(); };
    // The bucket starts as zeros, because when gradients are exported no rank has any for frozen
    // weights.
    values = at::zeros({CountElements(wanted(ranks.rank()))}, options);
    Resharder(ranks, PlanRoute(holdings, wanted, ranks.rank(), ranks.size()), options,
              export_options.bucket_bytes)
        .Move(weights.blocks, {&values, 1}, "export");
    values = values.cpu();
    return std::span(values.const_data_ptr<float>(), values.numel());
  };
  if (ranks.rank() == 0)
    return WriteModelFolder(*weights.layout, gather, source, target, export_options);
  for (const Bucket& bucket : BucketsOfExport(*weights.layout, export_options)) gather(bucket);
  return fs::path();
}

}  // namespace rankherd
