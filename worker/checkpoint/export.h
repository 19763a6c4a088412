// Writes weights as a Hugging Face model folder.
#pragma once

#include <cstdint>
#include <filesystem>

#include "absl/status/status.h"
#include "worker/model/weights.h"

namespace rankherd {

// `weights` are fp32, and stay so: in bf16, most of what a small learning rate changed would be
// rounded away. The config and tokenizer come from `source`. `target` appears whole or not at all.
absl::Status ExportModel(const Weights& weights, const std::filesystem::path& source,
                         const std::filesystem::path& target, int64_t shard_bytes = 5'000'000'000);

}  // namespace rankherd
