// This file exports what a job has trained. The trained weights come from a callback, any frozen
// weights come from the files of the model that the job started from, and adapters are merged in.
#pragma once

#include <string>
#include <vector>

#include "storage/model_folder.h"

namespace rankherd {

struct ExportPlan {
  // The folder that holds the model's config and tokenizer files.
  fs::path descriptions;
  // The folders to write: the whole model, and its adapters alone. Either may be empty.
  fs::path model = {};
  fs::path adapter = {};
  // The model that the job started from, and the name by which users know it. If `base` is empty,
  // frozen weights are written as `fetch` returns them, and unused tensors are left out.
  fs::path base = {};
  std::string base_name = {};
  std::string base_checksum = {};
  ExportOptions options = {};
};

// Returns the buckets that WriteTrainedModel() will fetch, in order.
std::vector<Bucket> BucketsOfExport(const WeightLayout& layout, const ExportPlan& plan);

// Writes the plan's folders. Returns the folders to which conflicting files were moved.
absl::StatusOr<std::vector<fs::path>> WriteTrainedModel(const WeightLayout& layout,
                                                        FetchBucket fetch, const ExportPlan& plan);

}  // namespace rankherd
