// Writes sharded weights as a Hugging Face model folder.
#pragma once

#include "absl/status/status.h"
#include "storage/model_folder.h"
#include "worker/memory/weights.h"
#include "worker/parallel/process_group.h"

namespace rankherd {

// As WriteModelFolder(), for all `ranks` together: the first one writes, and gathers a bucket at a
// time on `device` for that. `weights` are fp32.
absl::StatusOr<fs::path> ExportModel(const Weights& weights, const ProcessGroup& ranks,
                                     at::Device device, const fs::path& source,
                                     const fs::path& target, ExportOptions options = {});

}  // namespace rankherd
