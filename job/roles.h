// This file resolves a job's keys into the list of its roles, each of which is a model in a layout.
// Gangs, plans, drills, memory estimates, checkpoints and recovery all work from that list.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "models/model_config.h"
#include "rankherd/stored/checkpoint.pb.h"
#include "rankherd/v1/job.pb.h"
#include "sharding/mesh.h"

namespace rankherd {

// Only a job with a custom driver may have no model.
inline bool HasModel(const v1::JobSpec& job) { return !job.model().empty(); }
inline bool IsSupervised(const v1::JobSpec& job) { return job.algorithm() == "sft"; }
inline bool HasCritic(const v1::JobSpec& job) { return job.algorithm() == "ppo"; }
inline bool HasRollout(const v1::JobSpec& job) { return !IsSupervised(job); }
inline bool HasKlTerm(const v1::JobSpec& job) {
  return !IsSupervised(job) && job.grpo().kl_coef() > 0;
}
// With LoRA, the policy without its adapters serves as the reference, which then needs no role.
inline bool HasReference(const v1::JobSpec& job) {
  return HasKlTerm(job) && !job.policy().has_lora();
}

inline Mesh PolicyMesh(const v1::JobSpec& job) { return Mesh::Of(job.policy().parallel()); }
inline Mesh RolloutMesh(const v1::JobSpec& job) {
  const v1::JobSpec::RolloutParallel& parallel = job.rollout().parallel();
  return {.dp = parallel.dp(), .tp = parallel.tp(), .zero = parallel.zero()};
}

struct RoleSpec {
  enum class Kind : uint8_t { kPolicy, kCritic, kReference, kFrozen, kRewardModel, kRollout };

  bool is_trained() const { return kind == Kind::kPolicy || kind == Kind::kCritic; }
  Use use() const { return is_trained() ? Use::kTraining : Use::kForward; }

  Kind kind;
  // The name that users see, such as "critic" or "reward_model_2".
  std::string name;
  // The section of the job file that has the role's keys, such as "critic" or "reward.1".
  std::string key;
  Mesh mesh;
  // The role's own folder or hub name, or empty if it starts from the job's `model`.
  std::string model = {};
  Head head = Head::kLanguage;
  // The adapters and the frozen parts of the role's weights.
  stored::TrainedParts parts = {};
  // If this is 0, AutomaticTokenBudget() gives the size of a micro-batch.
  int micro_batch_tokens = 0;
  bool offload = false;
  // The index of the role's entry under `frozen` or `reward`, if it has one.
  int entry = -1;
};

// Returns the roles that hold a model, in the order of RoleSpec::Kind.
std::vector<RoleSpec> ModelRoles(const v1::JobSpec& job);

// Returns the key `parallel` of any role but the rollout, whose key has a type of its own.
v1::JobSpec::Parallel& ParallelOf(const RoleSpec& role, v1::JobSpec& job);
// Sets the key `model` of a role that has a model of its own.
void SetModelOf(const RoleSpec& role, const std::string& model, v1::JobSpec& job);

// The config of each role's model, with the role's head and parts, by the role's name.
using RoleConfigs = std::map<std::string, ModelConfig>;

}  // namespace rankherd
