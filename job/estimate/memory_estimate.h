// This file estimates the memory that a job's tensors take on each rank, from the model's config
// and without loading weights.
//
// The estimate mirrors what worker/ allocates for the longest prompts and responses that the job
// allows. The ranks of a pipeline stage are padded to the same shapes, so one figure covers them
// all. It assumes that the MoE router spreads tokens evenly over the experts.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "job/roles.h"

namespace rankherd {

// An agent holds a job's newest complete snapshot, and the one that is being taken.
inline constexpr int kSnapshotGenerations = 2;

struct SlotKind {
  bool gpu = false;
  // The memory of one GPU, or of a whole node if the job runs on CPUs.
  double bytes = 0;
};

struct MemoryPart {
  std::string name;
  double bytes = 0;
  // The section of the job file whose keys decide the size, such as "critic".
  std::string key = {};
};

// GangMemory is the memory that each worker of one gang needs.
struct GangMemory {
  double held_bytes() const;
  double peak_bytes() const;

  // The allocations that last for the whole job, such as "policy optimizer".
  std::vector<MemoryPart> held;
  // The peak memory that each phase, such as "train", needs on top of `held`.
  std::vector<MemoryPart> working;
  // The host memory for offloaded state, and for the copy that a checkpoint is written from.
  double host_bytes = 0;
  // The size of the worker's shards of one snapshot.
  double shard_bytes = 0;
  // The rank with the highest peak, which these figures describe. It is set only if the gang has
  // several pipeline stages.
  std::optional<int> fullest_rank;
};

inline bool ComputesInBf16(const v1::JobSpec& job, bool on_gpu) {
  return job.precision() == "bf16" || (job.precision() == "auto" && on_gpu);
}

// Returns an estimate for each gang, in the order of PlanGangs(). The job must have passed
// CheckLayouts().
std::vector<GangMemory> EstimateMemory(const v1::JobSpec& spec, const RoleConfigs& configs,
                                       SlotKind slot);

}  // namespace rankherd
