#include "training/roles/model_actors.h"

#include <algorithm>
#include <future>
#include <map>

#include "batch/work_sizes.h"
#include "common/status.h"
#include "common/text.h"
#include "job/estimate/memory_estimate.h"
#include "job/gangs.h"
#include "job/wire_settings.h"
#include "training/roles/mesh_calls.h"

namespace rankherd {
namespace {

constexpr std::string_view kSyncGroup = "weights";

// Spawns the job's gangs in parallel, and returns a map from each role's name to its gang.
absl::StatusOr<std::map<std::string, Gang>> SpawnGangs(Job& job, const v1::JobSpec& spec) {
  const std::vector<GangPlan> plans = PlanGangs(spec);
  std::vector<std::future<absl::StatusOr<Gang>>> starting;
  starting.reserve(plans.size());
  for (const GangPlan& plan : plans) {
    starting.push_back(std::async(std::launch::async, [&] {
      return job.Spawn({.name = plan.roles.front(), .program = std::string(builtin::kModelWorker)});
    }));
  }
  std::map<std::string, Gang> gangs;
  for (size_t i = 0; i < plans.size(); ++i) {
    RH_ASSIGN(const Gang gang, starting[i].get());
    for (const std::string& role : plans[i].roles) gangs.emplace(role, gang);
  }
  return gangs;
}

void FitToGangs(v1::JobSpec& spec, const std::map<std::string, Gang>& gangs) {
  const auto fit = [&](const char* role, const Mesh& mesh, auto& parallel) {
    if (gangs.contains(role)) parallel.set_dp(gangs.at(role).size() / mesh.ranks_per_batch());
  };
  fit("policy", PolicyMesh(spec), *spec.mutable_policy()->mutable_parallel());
  fit("reference", ReferenceMesh(spec), *spec.mutable_reference()->mutable_parallel());
  fit("rollout", RolloutMesh(spec), *spec.mutable_rollout()->mutable_parallel());
}

absl::StatusOr<wire::WeightSync> CreateSync(Job& job, const v1::JobSpec& spec, const Gang& trainers,
                                            const Gang& generators) {
  std::vector<GroupMember> members = trainers.members();
  if (!IsColocated(spec)) std::ranges::copy(generators.members(), std::back_inserter(members));
  RH_TRY(job.CreateGroup(kSyncGroup, members));
  wire::WeightSync sync;
  sync.set_group(kSyncGroup);
  *sync.mutable_from() = PolicyMesh(spec).ToMessage();
  *sync.mutable_to() = RolloutMesh(spec).ToMessage();
  sync.set_bucket_bytes(kBucketBytes);
  return sync;
}

absl::StatusOr<wire::RolloutConfig> RolloutConfigOf(Job& job, const v1::JobSpec& spec,
                                                    const wire::ModelSource& model,
                                                    const Gang& trainers, const Gang& generators) {
  wire::RolloutConfig rollout;
  *rollout.mutable_model() = model;
  if (spec.rollout().has_memory_fraction())
    rollout.set_memory_fraction(spec.rollout().memory_fraction());
  rollout.set_cuda_graphs(spec.rollout().cuda_graphs());
  rollout.set_least_cache_tokens(LongestSequence(spec));
  RH_ASSIGN(*rollout.mutable_mesh(),
            CreateMesh(job, generators, "rollout", RolloutMesh(spec), Use::kForward));
  if (!RolloutSharesWeights(spec)) {
    RH_ASSIGN(*rollout.mutable_sync(), CreateSync(job, spec, trainers, generators));
  }
  if (IsColocated(spec)) rollout.set_colocated_role("policy");
  return rollout;
}

wire::HostUse HostUseOf(const v1::JobSpec& spec, bool offload) {
  wire::HostUse use;
  use.set_offload(offload);
  if (spec.has_pinned_memory_gb())
    use.set_pinned_bytes(static_cast<int64_t>(spec.pinned_memory_gb() * (1 << 30)));
  return use;
}

}  // namespace

absl::Status CheckTokens(std::span<const int32_t> tokens, const ModelActors& models) {
  const auto unknown = std::ranges::find_if(
      tokens, [&](int32_t token) { return token < 0 || token >= models.config.vocab_size; });
  if (unknown == tokens.end()) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrCat("there is no token ", *unknown, " in a vocabulary of ",
                                            models.config.vocab_size));
}

absl::Status CheckPrompt(std::span<const int32_t> tokens, std::span<const PromptImage> images,
                         const ModelActors& models) {
  RH_TRY(CheckTokens(tokens, models));
  const std::optional<VisionConfig>& vision = models.config.vision;
  if (!vision) {
    return images.empty()
               ? absl::OkStatus()
               : absl::OutOfRangeError("a prompt has images, and the model reads only text");
  }
  const int64_t token_bytes = 3 * vision->token_side() * vision->token_side();
  int64_t free = 0;
  int64_t covered = 0;
  for (const PromptImage& image : images) {
    const int64_t count = int64_t{image.rows} * image.columns;
    if (image.rows < 1 || count < 1 || image.start < free ||
        image.start + count > std::ssize(tokens) ||
        std::ranges::count(tokens.subspan(image.start, count), vision->image_token) != count) {
      return absl::OutOfRangeError(absl::StrCat("the image at token ", image.start,
                                                " of a prompt has no image tokens of its own"));
    }
    if (std::ssize(image.pixels) != count * token_bytes) {
      return absl::OutOfRangeError(absl::StrCat("an image has ", image.pixels.size(),
                                                " bytes, and its tokens call for ",
                                                count * token_bytes));
    }
    free = image.start + count;
    covered += count;
  }
  if (std::ranges::count(tokens, vision->image_token) == covered) return absl::OkStatus();
  return absl::OutOfRangeError("a prompt has image tokens without an image; pass its `images` too");
}

absl::StatusOr<ModelActors> StartModelActors(Job& job, v1::JobSpec& spec, wire::ModelSource model) {
  RH_ASSIGN(const auto gangs, SpawnGangs(job, spec));
  FitToGangs(spec, gangs);
  const Gang& trainers = gangs.at("policy");
  *model.mutable_trained() = TrainedPartsOf(spec);
  model.set_bf16(ComputesInBf16(spec, trainers.device() == "cuda"));
  job.Say(absl::StrCat("loading the model in ", model.bf16() ? "bf16" : "fp32", " on ",
                       trainers.device(), HasRollout(spec) ? ", " + spec.placement() : "",
                       ", with ", Count(trainers.size(), "policy rank"),
                       trainers.size() > 1 ? ": " + Describe(PolicyMesh(spec)) : ""));

  wire::PolicyConfig policy;
  *policy.mutable_model() = model;
  *policy.mutable_optimizer() = AdamWSettingsOf(spec);
  *policy.mutable_host() = HostUseOf(spec, spec.policy().offload());
  policy.mutable_adapters()->set_folder(spec.policy().lora().adapter());
  policy.mutable_adapters()->set_seed(spec.seed());
  policy.set_will_save(SavesCheckpoints(spec));
  policy.set_activation_checkpointing(spec.policy().activation_checkpointing());
  RH_ASSIGN(*policy.mutable_mesh(),
            CreateMesh(job, trainers, "policy", PolicyMesh(spec), Use::kTraining));

  wire::ReferenceConfig reference;
  *reference.mutable_model() = model;
  *reference.mutable_host() = HostUseOf(spec, spec.reference().offload());
  if (HasReference(spec)) {
    RH_ASSIGN(*reference.mutable_mesh(), CreateMesh(job, gangs.at("reference"), "reference",
                                                    ReferenceMesh(spec), Use::kForward));
  }

  wire::RolloutConfig rollout;
  if (HasRollout(spec)) {
    RH_ASSIGN(rollout, RolloutConfigOf(job, spec, model, trainers, gangs.at("rollout")));
    if (!IsColocated(spec)) *policy.mutable_sync() = rollout.sync();
  }

  const Future<ActorGroup<builtin::Policy>> policies =
      trainers.Create<builtin::Policy>("policy", policy);
  std::optional<Future<ActorGroup<builtin::Reference>>> references;
  if (HasReference(spec))
    references = gangs.at("reference").Create<builtin::Reference>("reference", reference);
  std::optional<Future<ActorGroup<builtin::Rollout>>> rollouts;
  if (HasRollout(spec)) {
    rollouts = gangs.at("rollout").Create<builtin::Rollout>("rollout", rollout);
    RH_TRY(AwaitAll(policies, *rollouts));
  }

  RH_ASSIGN(const ActorGroup<builtin::Policy> trained, policies.Get());
  ModelActors actors = {.policy = trained,
                        .reference = std::nullopt,
                        .rollout = std::nullopt,
                        .on_gpu = trainers.device() == "cuda"};
  if (rollouts) {
    RH_ASSIGN(actors.rollout, rollouts->Get());
  }
  if (references) {
    RH_ASSIGN(actors.reference, references->Get());
  }
  return actors;
}

}  // namespace rankherd
