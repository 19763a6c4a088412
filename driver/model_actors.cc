#include "driver/model_actors.h"

#include <future>
#include <map>

#include "common/status.h"
#include "common/text.h"
#include "plan/gangs.h"

namespace rankherd {
namespace {

constexpr std::string_view kDataParallelGroup = "policy.dp";
constexpr std::string_view kSyncGroup = "weights";

// By role.
absl::StatusOr<std::map<std::string, Gang>> SpawnGangs(Job& job, const v1::JobSpec& spec) {
  const std::vector<GangPlan> plans = PlanGangs(spec);
  std::vector<std::future<absl::StatusOr<Gang>>> starting;
  starting.reserve(plans.size());
  for (const GangPlan& plan : plans) {
    starting.push_back(std::async(std::launch::async, [&] {
      return job.Spawn({.name = plan.roles.front(), .program = std::string(kModelWorker)});
    }));
  }
  std::map<std::string, Gang> gangs;
  for (size_t i = 0; i < plans.size(); ++i) {
    RH_ASSIGN(const Gang gang, starting[i].get());
    for (const std::string& role : plans[i].roles) gangs.emplace(role, gang);
  }
  return gangs;
}

std::vector<GroupMember> WithRanksOf(const Gang& gang, std::vector<GroupMember> members = {}) {
  for (int rank = 0; rank < gang.size(); ++rank) members.push_back({gang.name(), rank});
  return members;
}

}  // namespace

absl::StatusOr<ModelActors> StartModelActors(Job& job, const v1::JobSpec& spec,
                                             wire::ModelSource model) {
  RH_ASSIGN(const auto gangs, SpawnGangs(job, spec));
  const Gang& trainers = gangs.at("policy");
  const Gang& generators = gangs.at("rollout");
  model.set_bf16(spec.precision() == "bf16" ||
                 (spec.precision() == "auto" && trainers.device() == "cuda"));
  job.Say(absl::StrCat("loading the model in ", model.bf16() ? "bf16" : "fp32", " on ",
                       trainers.device(), ", ", spec.placement(), ", with ",
                       Count(trainers.size(), "policy rank")));

  wire::PolicyConfig policy;
  *policy.mutable_model() = model;
  *policy.mutable_optimizer() = spec.optimizer();
  policy.set_activation_checkpointing(spec.policy().activation_checkpointing());
  policy.set_data_parallel_group(kDataParallelGroup);
  RH_TRY(job.CreateGroup(kDataParallelGroup, WithRanksOf(trainers)));

  wire::RolloutConfig rollout;
  *rollout.mutable_model() = model;
  if (spec.rollout().has_memory_fraction())
    rollout.set_memory_fraction(spec.rollout().memory_fraction());
  if (generators.name() == trainers.name()) {
    rollout.set_colocated_role("policy");
  } else {
    policy.set_sync_group(kSyncGroup);
    rollout.set_sync_group(kSyncGroup);
    RH_TRY(job.CreateGroup(kSyncGroup, WithRanksOf(generators, {{trainers.name(), 0}})));
  }

  const Future<ActorGroup<Policy>> policies = trainers.Create<Policy>("policy", policy);
  std::optional<Future<ActorGroup<Reference>>> references;
  if (HasReference(spec)) references = gangs.at("reference").Create<Reference>("reference", model);
  const Future<ActorGroup<Rollout>> rollouts = generators.Create<Rollout>("rollout", rollout);

  RH_TRY(AwaitAll(policies, rollouts));
  ModelActors actors = {
      .policy = *policies.Get(), .reference = std::nullopt, .rollout = *rollouts.Get()};
  if (references) {
    RH_ASSIGN(actors.reference, references->Get());
  }
  return actors;
}

}  // namespace rankherd
