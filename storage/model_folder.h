// Writes a Hugging Face model folder, from wherever its weights are.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "batch/work_sizes.h"
#include "common/file.h"
#include "models/layout/weight_layout.h"

namespace rankherd {

struct ExportOptions {
  // Unless one tensor is larger.
  int64_t file_bytes = 5'000'000'000;
  int64_t bucket_bytes = kBucketBytes;
  // A gradient is written for a diagnosis, and may be anything.
  bool only_finite = true;
};

// Packed slices of whole tensors.
using Bucket = std::vector<Slice>;

// Those that WriteModelFolder() will ask for, in order.
std::vector<Bucket> BucketsOfExport(const WeightLayout& layout, ExportOptions options);

// Returns the paths within `model` of its config, its tokenizer, its templates and any processor.
std::vector<std::string> DescriptionsIn(const fs::path& model);

// By file name: the config, for weights in fp32, the tokenizer, and any processor.
absl::StatusOr<std::map<std::string, std::string>> ReadDescriptions(const fs::path& model);

// The weights are fp32: in bf16, most of what a small learning rate changed would be rounded away.
// `fetch` gives a bucket's values, which last until its next call. The descriptions come from
// `source`. `target` appears whole or not at all, and not if a weight is not finite, which is
// OUT_OF_RANGE. It replaces any model there, and other files stay. Returns the folder to which it
// has moved those that differ from the new ones, or an empty path.
absl::StatusOr<fs::path> WriteModelFolder(
    const WeightLayout& layout,
    absl::FunctionRef<absl::StatusOr<std::span<const float>>(const Bucket&)> fetch,
    const fs::path& source, const fs::path& target, ExportOptions options = {});

}  // namespace rankherd
