// This file writes a Hugging Face model folder, with weights that a callback supplies.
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
#include "storage/weight_files.h"

namespace rankherd {

struct ExportOptions {
  StoredType type() const { return bf16 ? StoredType::kBf16 : StoredType::kF32; }

  // The maximum size of the data in one safetensors file. Only a single larger tensor exceeds it.
  int64_t file_bytes = 5'000'000'000;
  int64_t bucket_bytes = kBucketBytes;
  // Whether a NaN or an infinity fails the export. Turn this off to dump gradients for debugging.
  bool only_finite = true;
  // Weights are fp32 unless this is set, because bf16 rounds away most of what a small learning
  // rate has changed.
  bool bf16 = false;
};

// A Bucket is a list of slices that are fetched together. Their boxes are in the coordinates of the
// unsharded tensors, and their values lie back to back.
using Bucket = std::vector<Slice>;

// A FetchBucket returns a bucket's values, which must stay valid until its next call.
using FetchBucket = absl::FunctionRef<absl::StatusOr<std::span<float>>(const Bucket&)>;

// Cuts `tensors` into buckets of up to `bucket_bytes` in fp32.
std::vector<Bucket> InBuckets(std::span<const Slice> tensors, int64_t bucket_bytes);
// Returns the buckets that WriteModelFolder() will fetch, in order.
std::vector<Bucket> BucketsOfModel(const WeightLayout& layout, ExportOptions options);

// Returns the paths, relative to `model`, of the files that describe the model: its config, its
// tokenizer, its chat templates and any image processor's config.
std::vector<std::string> DescriptionsIn(const fs::path& model);

// Returns the contents of the model's config, tokenizer, template and processor files, by file
// name. The config's dtype is changed to float32 or bfloat16, to match exported weights.
absl::StatusOr<std::map<std::string, std::string>> ReadDescriptions(const fs::path& model,
                                                                    bool bf16 = false);
absl::Status WriteDescriptions(const std::map<std::string, std::string>& descriptions,
                               const fs::path& folder);

// Has `write` fill an empty folder, which then replaces `target`. So `target` appears complete or
// not at all. Weights that are already at `target` are replaced, and other files there are kept.
// Old files that conflict with the new ones are moved to another folder. Returns the path of that
// folder, or an empty path if there was no conflict.
absl::StatusOr<fs::path> ReplaceFolder(const fs::path& target,
                                       absl::FunctionRef<absl::Status(const fs::path&)> write);

// Writes a Hugging Face model folder at `target`, with ReplaceFolder(). The config and tokenizer
// are copied from `source`, and the tensors of `copied` go into a file of their own as they are. A
// weight that is not finite fails the export with OUT_OF_RANGE.
absl::StatusOr<fs::path> WriteModelFolder(const WeightLayout& layout, FetchBucket fetch,
                                          const LocatedWeights& copied, const fs::path& source,
                                          const fs::path& target, ExportOptions options);

}  // namespace rankherd
