// This file exports sharded weights as a Hugging Face model folder.
#pragma once

#include "absl/status/status.h"
#include "storage/trained_model.h"
#include "worker/memory/weights.h"
#include "worker/parallel/process_group.h"

namespace rankherd {

// Writes the model with WriteTrainedModel(). All `ranks` must call this together. Rank 0 gathers
// the weights on `device`, one bucket at a time, and writes them. The other ranks return an empty
// list. `weights` must be fp32.
absl::StatusOr<std::vector<fs::path>> ExportModel(const Weights& weights, const ProcessGroup& ranks,
                                                  at::Device device, const ExportPlan& plan);

}  // namespace rankherd
