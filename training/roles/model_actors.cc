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

void FitToGangs(v1::JobSpec& spec, const RoleGangs& gangs) {
  for (const RoleSpec& role : ModelRoles(spec)) {
    const int dp = gangs.at(role.name).size() / role.mesh.ranks_per_batch();
    if (role.kind == RoleSpec::Kind::kRollout) {
      spec.mutable_rollout()->mutable_parallel()->set_dp(dp);
    } else {
      ParallelOf(role, spec).set_dp(dp);
    }
  }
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

// Returns the rollout's config apart from the source of its weights.
absl::StatusOr<wire::RolloutConfig> EngineConfigOf(Job& job, const v1::JobSpec& spec,
                                                   const wire::ModelSource& model,
                                                   const Gang& generators) {
  wire::RolloutConfig rollout;
  *rollout.mutable_model() = model;
  if (spec.rollout().has_memory_fraction())
    rollout.set_memory_fraction(spec.rollout().memory_fraction());
  rollout.set_cuda_graphs(spec.rollout().cuda_graphs() && generators.device() == "cuda");
  RH_ASSIGN(*rollout.mutable_mesh(),
            CreateMesh(job, generators, "rollout", RolloutMesh(spec), Use::kForward));
  return rollout;
}

absl::StatusOr<wire::RolloutConfig> RolloutConfigOf(Job& job, const v1::JobSpec& spec,
                                                    const wire::ModelSource& model,
                                                    const Gang& trainers, const Gang& generators) {
  RH_ASSIGN(wire::RolloutConfig rollout, EngineConfigOf(job, spec, model, generators));
  rollout.set_least_cache_tokens(LongestSequence(spec));
  rollout.set_records_routing(spec.policy().routing_replay());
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

// Creates the role's collective groups, and returns what the configs of all its actors share.
template <class Config>
absl::StatusOr<Config> ConfigOf(Job& job, const v1::JobSpec& spec, const RoleSpec& role,
                                const wire::ModelSource& model, const Gang& gang) {
  Config config;
  *config.mutable_model() = model;
  *config.mutable_host() = HostUseOf(spec, role.offload);
  RH_ASSIGN(*config.mutable_mesh(), CreateMesh(job, gang, role.name, role.mesh, role.use()));
  return config;
}

template <class Contract>
Future<RoleActors<Contract>> Create(const Gang& gang, const RoleSpec& role,
                                    const RoleConfigs& configs,
                                    const typename Contract::Config& config) {
  return gang.Create<Contract>(role.name, config)
      .Then([role, model = configs.at(role.name),
             on_gpu = gang.device() == "cuda"](const ActorGroup<Contract>& ranks) {
        return RoleActors<Contract>{role, model, ranks, on_gpu};
      });
}

void AddTrainingSettings(const v1::JobSpec& spec, const RoleSpec& role,
                         wire::TrainedConfig& config) {
  *config.mutable_optimizer() = AdamWSettingsOf(spec);
  config.set_will_save(SavesCheckpoints(spec));
  config.set_activation_checkpointing(spec.policy().activation_checkpointing());
  if (!role.parts.has_lora()) return;
  config.mutable_adapters()->set_folder(spec.policy().lora().adapter());
  config.mutable_adapters()->set_seed(spec.seed());
}

}  // namespace

absl::Status CheckTokens(std::span<const int32_t> tokens, const ModelConfig& config) {
  const auto unknown = std::ranges::find_if(
      tokens, [&](int32_t token) { return token < 0 || token >= config.vocab_size; });
  if (unknown == tokens.end()) return absl::OkStatus();
  return absl::OutOfRangeError(
      absl::StrCat("there is no token ", *unknown, " in a vocabulary of ", config.vocab_size));
}

absl::Status CheckPrompt(std::span<const int32_t> tokens, std::span<const PromptImage> images,
                         const ModelConfig& config) {
  RH_TRY(CheckTokens(tokens, config));
  const std::optional<VisionConfig>& vision = config.vision;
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

absl::StatusOr<RoleGangs> SpawnGangs(Job& job, const v1::JobSpec& spec) {
  const std::vector<GangPlan> plans = PlanGangs(spec);
  std::vector<std::future<absl::StatusOr<Gang>>> starting;
  starting.reserve(plans.size());
  for (const GangPlan& plan : plans) {
    starting.push_back(std::async(std::launch::async, [&] {
      return job.Spawn({.name = plan.roles.front(), .program = std::string(builtin::kModelWorker)});
    }));
  }
  RoleGangs gangs;
  for (size_t i = 0; i < plans.size(); ++i) {
    RH_ASSIGN(const Gang gang, starting[i].get());
    for (const std::string& role : plans[i].roles) gangs.emplace(role, gang);
  }
  return gangs;
}

absl::StatusOr<ModelActors> StartModelActors(Job& job, v1::JobSpec& spec, const RoleGangs& gangs,
                                             const RoleSources& sources,
                                             const RoleConfigs& configs) {
  FitToGangs(spec, gangs);
  const Gang& trainers = gangs.at("policy");
  ModelActors models;
  const bool bf16 = ComputesInBf16(spec, trainers.device() == "cuda");
  job.Say(absl::StrCat("loading the model in ", bf16 ? "bf16" : "fp32", " on ", trainers.device(),
                       HasRollout(spec) ? ", " + spec.placement() : "", ", with ",
                       Count(trainers.size(), "policy rank"),
                       trainers.size() > 1 ? ": " + Describe(PolicyMesh(spec)) : ""));
  const auto source_of = [&](const RoleSpec& role) {
    wire::ModelSource model = sources.at(role.name);
    *model.mutable_trained() = role.parts;
    model.set_head(static_cast<wire::ModelSource::Head>(role.head));
    model.set_bf16(bf16);
    if (role.kind != RoleSpec::Kind::kRewardModel) model.set_longest_sequence(MostPositions(spec));
    return model;
  };

  std::vector<RoleSpec> roles = ModelRoles(spec);
  wire::RolloutConfig rollout;
  if (HasRollout(spec)) {
    RH_ASSIGN(rollout,
              RolloutConfigOf(job, spec, source_of(roles.back()), trainers, gangs.at("rollout")));
    roles.pop_back();
  }
  std::vector<Future<TrainedActors>> trained;
  std::vector<Future<FrozenActors>> frozen;
  for (const RoleSpec& role : roles) {
    const Gang& gang = gangs.at(role.name);
    if (!role.is_trained()) {
      RH_ASSIGN(const auto config,
                ConfigOf<wire::FrozenConfig>(job, spec, role, source_of(role), gang));
      frozen.push_back(Create<builtin::FrozenModel>(gang, role, configs, config));
      continue;
    }
    RH_ASSIGN(auto config, ConfigOf<wire::TrainedConfig>(job, spec, role, source_of(role), gang));
    AddTrainingSettings(spec, role, config);
    config.set_will_restore(job.attempt().number > 0);
    if (role.kind == RoleSpec::Kind::kPolicy && !IsColocated(spec))
      *config.mutable_sync() = rollout.sync();
    trained.push_back(Create<builtin::TrainedModel>(gang, role, configs, config));
  }
  const auto all_trained = AllOf(std::move(trained));
  const auto all_frozen = AllOf(std::move(frozen));
  if (HasRollout(spec)) {
    const auto engines = gangs.at("rollout").Create<builtin::Rollout>("rollout", rollout);
    RH_TRY(AwaitAll(all_trained, all_frozen, engines));
    RH_ASSIGN(models.rollout, engines.Get());
  }
  RH_ASSIGN(models.trained, all_trained.Get());
  RH_ASSIGN(models.frozen, all_frozen.Get());
  return models;
}

absl::StatusOr<ActorGroup<builtin::Rollout>> StartLoneRollout(Job& job, const v1::JobSpec& spec,
                                                              const Gang& gang,
                                                              wire::ModelSource model,
                                                              int64_t least_cache_tokens) {
  *model.mutable_trained() = ModelRoles(spec).back().parts;
  model.set_bf16(ComputesInBf16(spec, gang.device() == "cuda"));
  job.Say(absl::StrCat("loading the model in ", model.bf16() ? "bf16" : "fp32", " on ",
                       gang.device(), ", with ", Count(gang.size(), "rank"),
                       gang.size() > 1 ? ": " + Describe(RolloutMesh(spec)) : ""));
  RH_ASSIGN(wire::RolloutConfig config, EngineConfigOf(job, spec, model, gang));
  config.set_least_cache_tokens(least_cache_tokens);
  config.set_loads_weights(true);
  config.set_adapter_folder(spec.policy().lora().adapter());
  return gang.Create<builtin::Rollout>("rollout", config).Get();
}

}  // namespace rankherd
