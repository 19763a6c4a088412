#include "worker/checkpoint/export.h"

#include "worker/parallel/resharder.h"

namespace rankherd {

absl::StatusOr<std::vector<fs::path>> ExportModel(const Weights& weights, const ProcessGroup& ranks,
                                                  at::Device device, const ExportPlan& plan) {
  const ShardMap holdings(weights.layout->config, weights.layout->partition);
  const at::TensorOptions options = weights.options().device(device);
  at::Tensor values;
  const auto gather = [&](const Bucket& bucket) {
    const auto wanted = [&](int rank) { return rank == 0 ? bucket : Bucket(); };
    // The bucket starts as zeros, because no rank contributes to frozen weights.
    values = at::zeros({CountElements(wanted(ranks.rank()))}, options);
    Resharder(ranks, PlanRoute(holdings, wanted, ranks.rank(), ranks.size()), options,
              plan.options.bucket_bytes)
        .Move(weights.blocks, {&values, 1}, "export");
    values = values.cpu();
    return std::span(values.mutable_data_ptr<float>(), values.numel());
  };
  if (ranks.rank() == 0) return WriteTrainedModel(*weights.layout, gather, plan);
  for (const Bucket& bucket : BucketsOfExport(*weights.layout, plan)) gather(bucket);
  return std::vector<fs::path>();
}

}  // namespace rankherd
