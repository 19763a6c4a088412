// This file exports sharded weights as a Hugging Face model folder.
#pragma once

#include "absl/status/status.h"
#include "storage/model_folder.h"
#include "worker/memory/weights.h"
#include "worker/parallel/process_group.h"

namespace rankherd {

// Writes the model with WriteModelFolder(). All `ranks` must call this together. Rank 0 gathers the
// weights on `device`, one bucket at a time, and writes them. The other ranks return an empty path.
// `weights` must be fp32.
absl::StatusOr<fs::path> ExportModel(const Weights& weights, const ProcessGroup& ranks,
                                     at::Device device, const fs::path& source,
                                     const fs::path& target, ExportOptions options = {});

}  // namespace rankherd
