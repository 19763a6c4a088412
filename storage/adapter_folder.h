// This file reads and writes LoRA adapters as a PEFT folder, and merges them into a model's
// weights.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "storage/trained_model.h"
#include "storage/weight_files.h"

namespace rankherd {

// The values of each adapter tensor in row-major order, by the tensor's index in its layout.
using AdapterValues = std::map<int, std::vector<float>>;

// Returns the buckets that FetchAdapters() will fetch, in order.
std::vector<Bucket> BucketsOfAdapters(const WeightLayout& layout, ExportOptions options);
absl::StatusOr<AdapterValues> FetchAdapters(const WeightLayout& layout, FetchBucket fetch,
                                            ExportOptions options);

// Reads one adapter tensor from the entries that LocateAdapters() has found.
absl::StatusOr<std::vector<float>> ReadAdapter(const LocatedWeights& located,
                                               const ShardedTensor& tensor);

// Writes the plan's PEFT folder, in the way that WriteModelFolder() writes a model.
absl::StatusOr<fs::path> WriteAdapterFolder(const WeightLayout& layout,
                                            const AdapterValues& adapters, const ExportPlan& plan);

// Adds the product of a tensor's adapter to `values`, which hold `slice` of that tensor row by row.
// It does nothing if the tensor has no adapter.
void MergeAdapter(const WeightLayout& layout, const AdapterValues& adapters, const Slice& slice,
                  std::span<float> values);

}  // namespace rankherd
