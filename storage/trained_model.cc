#include "storage/trained_model.h"

#include <algorithm>

#include "common/status.h"
#include "storage/adapter_folder.h"

namespace rankherd {
namespace {

absl::StatusOr<fs::path> WriteMergedModel(const WeightLayout& layout, FetchBucket fetch,
                                          const AdapterValues& adapters, const ExportPlan& plan) {
  LocatedWeights base;
  if (!plan.base.empty() && std::ranges::any_of(layout.blocks, &BlockLayout::frozen)) {
    RH_ASSIGN(base, LocateWeights(plan.base, layout));
  }
  LocatedWeights unused;
  if (!plan.base.empty() && !layout.config.files.unused.empty()) {
    RH_ASSIGN(unused, LocateUnused(plan.base, layout.config));
  }
  const auto with_frozen = [&](const Bucket& bucket) -> absl::StatusOr<std::span<float>> {
    RH_ASSIGN(const std::span<float> values, fetch(bucket));
    for (const Slice& slice : bucket) {
      if (base.empty() || !layout.IsFrozen(slice.tensor)) continue;
      const std::span<float> own = values.subspan(slice.offset, slice.box.elements());
      RH_TRY(ReadBox(base, layout.tensors[slice.tensor].name, slice.box, own));
      MergeAdapter(layout, adapters, slice, own);
    }
    return values;
  };
  return WriteModelFolder(layout, with_frozen, unused, plan.descriptions, plan.model, plan.options);
}

}  // namespace

std::vector<Bucket> BucketsOfExport(const WeightLayout& layout, const ExportPlan& plan) {
  std::vector<Bucket> buckets = BucketsOfAdapters(layout, plan.options);
  if (!plan.model.empty())
    std::ranges::move(BucketsOfModel(layout, plan.options), std::back_inserter(buckets));
  return buckets;
}

absl::StatusOr<std::vector<fs::path>> WriteTrainedModel(const WeightLayout& layout,
                                                        FetchBucket fetch, const ExportPlan& plan) {
  RH_ASSIGN(const AdapterValues adapters, FetchAdapters(layout, fetch, plan.options));
  std::vector<fs::path> set_aside;
  if (!plan.adapter.empty()) {
    RH_ASSIGN(set_aside.emplace_back(), WriteAdapterFolder(layout, adapters, plan));
  }
  if (!plan.model.empty()) {
    RH_ASSIGN(set_aside.emplace_back(), WriteMergedModel(layout, fetch, adapters, plan));
  }
  std::erase(set_aside, fs::path());
  return set_aside;
}

}  // namespace rankherd
