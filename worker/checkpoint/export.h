// Writes weights as a Hugging Face model folder.
#pragma once

#include <cstdint>
#include <filesystem>

#include "absl/status/status.h"
#include "plan/work_sizes.h"
#include "worker/model/weights.h"
#include "worker/parallel/group.h"

namespace rankherd {

struct ExportSizes {
  // Unless one tensor is larger.
  int64_t file_bytes = 5'000'000'000;
  int64_t bucket_bytes = kBucketBytes;
};

// `weights` are fp32, and stay so: in bf16, most of what a small learning rate changed would be
// rounded away. The config and tokenizer come from `source`. `target` appears whole or not at all.
// For all `ranks` together: the first one writes, and gathers a bucket at a time for that.
absl::Status ExportModel(const Weights& weights, const Group& ranks,
                         const std::filesystem::path& source, const std::filesystem::path& target,
                         ExportSizes sizes = {});

}  // namespace rankherd
