// The memory that a job's tensors take on each rank, from the model's config alone.
//
// It follows what worker/ allocates, for prompts and responses as long as the job allows. Ranks of
// a stage are padded to the same shapes, so one figure serves for all of them. Tokens are taken to
// spread evenly over experts.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "models/model_config.h"
#include "rankherd/v1/job.pb.h"

namespace rankherd {

struct SlotKind {
  bool gpu = false;
  // Of a GPU, or of a CPU node.
  double bytes = 0;
};

struct MemoryPart {
  std::string name;
  double bytes = 0;
};

// Of each worker of one gang.
struct GangMemory {
  double held_bytes() const;
  double peak_bytes() const;

  // For the whole job, as in "policy optimizer".
  std::vector<MemoryPart> held;
  // By phase, the most that it needs on top of that.
  std::vector<MemoryPart> working;
  // Beside the device: what is offloaded, and the snapshot for checkpoints.
  double host_bytes = 0;
  // Where stages differ: the rank that these figures are of.
  std::optional<int> fullest_rank;
};

inline bool ComputesInBf16(const v1::JobSpec& job, bool on_gpu) {
  return job.precision() == "bf16" || (job.precision() == "auto" && on_gpu);
}

// In the order of PlanGangs(). The job has passed CheckLayouts().
std::vector<GangMemory> EstimateMemory(const v1::JobSpec& job, const ModelConfig& config,
                                       SlotKind slot);

}  // namespace rankherd
