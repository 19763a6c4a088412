#include "driver/trainer.h"

#include <algorithm>

#include "plan/advantage.h"
#include "plan/aggregation.h"
#include "plan/gangs.h"
#include "plan/schedule.h"

namespace rankherd {
namespace {

UpdateSize SizeOf(std::span<const Sample> samples, const v1::JobSpec& spec) {
  UpdateSize size = {.horizon = static_cast<double>(spec.rollout().max_new_tokens())};
  for (const Sample& sample : samples) {
    if (!sample.scored()) continue;
    size.responses += 1;
    size.tokens += sample.completion.tokens_size();
  }
  return size;
}

std::vector<SampleView> WeightedViews(const Step& step, std::span<const Sample> samples,
                                      const v1::JobSpec& spec) {
  const UpdateSize size = SizeOf(samples, spec);
  Aggregation& weight_of = Choose(Aggregations(), spec.grpo().loss());
  std::vector<SampleView> views;
  for (const Sample& sample : samples) {
    const double weight = sample.scored() ? weight_of(sample.completion.tokens_size(), size) : 0;
    views.push_back({.prompt = step.prompts[sample.prompt].tokens,
                     .response = sample.completion.tokens(),
                     .weight = static_cast<float>(weight),
                     .advantage = static_cast<float>(sample.advantage),
                     .old_logprobs = sample.old_logprobs,
                     .ref_logprobs = sample.ref_logprobs});
    if (spec.grpo().has_importance_cap())
      views.back().rollout_logprobs = sample.completion.logprobs();
  }
  return views;
}

wire::BackwardRequest LossSettings(const v1::JobSpec& spec) {
  const v1::JobSpec::Grpo& grpo = spec.grpo();
  wire::BackwardRequest request;
  request.set_temperature(spec.rollout().temperature());
  request.set_objective(grpo.objective());
  request.set_clip_low(grpo.clip_low());
  request.set_clip_high(grpo.clip_high());
  if (grpo.dual_clip() > 1) request.set_dual_clip(grpo.dual_clip());
  request.set_kl_coef(grpo.kl_coef());
  request.set_entropy_coef(grpo.entropy_coef());
  request.set_importance_cap(grpo.importance_cap());
  return request;
}

absl::Status StoreLogProbs(const PlannedBatch& batch, std::span<const wire::LogProbs> by_rank,
                           std::span<Sample> samples, std::vector<float> Sample::* field) {
  RH_ASSIGN(auto by_sample, batch.BySample(by_rank));
  for (size_t i = 0; i < samples.size(); ++i) samples[i].*field = std::move(by_sample[i]);
  return absl::OkStatus();
}

}  // namespace

Trainer::Trainer(const GrpoContext& context, Sampler& sampler,
                 std::filesystem::path gradients_folder, const stored::Checkpoint& state)
    : context_(context),
      spec_(context.spec),
      sampler_(sampler),
      gradients_folder_(std::move(gradients_folder)),
      non_finite_(spec_.optimizer().non_finite_steps()),
      weight_version_(state.weight_version()) {
  sampler_.Seek(state.data());
}

void Trainer::Describe(stored::Checkpoint& state) const {
  state.set_weight_version(weight_version_);
  *state.mutable_data() = sampler_.position();
}

absl::StatusOr<std::optional<Step>> Trainer::RunStep(int number, GoOn go_on) {
  Step step = {.number = number,
               .weight_version = weight_version_,
               .lr = LearningRate(spec_.optimizer(), number, context_.total_steps)};
  Phases phases(context_.job, step, go_on);
  RH_TRY(sampler_.Fill(step, phases));
  AddAdvantages(step);
  RH_TRY(phases.Run("reference", "ref", [&] { return AddReferenceLogProbs(step); }));
  RH_TRY(phases.Run("train", "old_log_prob", [&] { return AddOldLogProbs(step); }));
  RH_TRY(phases.Run("train", "update_actor", [&] { return Train(step); }));

  if (phases.given_up()) return std::nullopt;
  step.timings["step"] = phases.elapsed();
  return step;
}

void Trainer::AddAdvantages(Step& step) const {
  const size_t group_size = spec_.grpo().samples_per_prompt();
  for (std::span<Sample> rest = step.trained(); !rest.empty(); rest = rest.subspan(group_size)) {
    const std::vector<double> advantages =
        GroupAdvantages(RewardsOf(rest.first(group_size)), spec_.grpo().advantage());
    for (size_t i = 0; i < group_size; ++i) rest[i].advantage = advantages[i];
  }
}

template <class Role>
absl::Status Trainer::AddLogProbs(Step& step, const ActorGroup<Role>& actors,
                                  const PlannedBatch& batch, std::vector<float> Sample::* field,
                                  const Drills& drills) {
  wire::LogProbsRequest request;
  request.set_temperature(spec_.rollout().temperature());
  *request.mutable_drills() = drills;
  RH_ASSIGN(const auto replies,
            sampler_.Await(actors.Scatter(Role::kLogProbs, batch.Requests(request))));
  for (const wire::LogProbs& reply : replies) {
    step.NoteMemory(std::is_same_v<Role, Reference> ? "reference" : "train",
                    reply.memory().peak_bytes());
  }
  return StoreLogProbs(batch, replies, step.trained(), field);
}

absl::Status Trainer::AddReferenceLogProbs(Step& step) {
  const std::optional<ActorGroup<Reference>>& reference = context_.models.reference;
  if (!reference || step.trained().empty()) return absl::OkStatus();
  const PlannedBatch batch(WeightedViews(step, step.trained(), spec_), ReferenceMesh(spec_),
                           spec_.reference().micro_batch_tokens());
  return AddLogProbs(step, *reference, batch, &Sample::ref_logprobs,
                     context_.DrillsFor("reference", step.number));
}

size_t Trainer::MiniBatchSamples() const {
  const size_t prompts = spec_.grpo().has_mini_batch_prompts() ? spec_.grpo().mini_batch_prompts()
                                                               : spec_.data().prompts_per_step();
  return prompts * spec_.grpo().samples_per_prompt();
}

absl::Status Trainer::AddOldLogProbs(Step& step) {
  // With one mini-batch, its own first forward pass gives them.
  if (MiniBatchSamples() >= step.trained().size()) return absl::OkStatus();
  const PlannedBatch batch(WeightedViews(step, step.trained(), spec_), PolicyMesh(spec_),
                           spec_.policy().micro_batch_tokens());
  return AddLogProbs(step, context_.models.policy, batch, &Sample::old_logprobs, {});
}

absl::Status Trainer::Train(Step& step) {
  for (int epoch = 0; epoch < std::max(1, spec_.grpo().update_epochs()); ++epoch) {
    for (std::span<Sample> rest = step.trained(); !rest.empty();) {
      const size_t count = std::min(MiniBatchSamples(), rest.size());
      RH_TRY(TrainOn(step, rest.first(count)));
      rest = rest.subspan(count);
    }
  }
  return non_finite_.EndStep(step.number);
}

absl::Status Trainer::TrainOn(Step& step, std::span<Sample> mini_batch) {
  const PlannedBatch batch(WeightedViews(step, mini_batch, spec_), PolicyMesh(spec_),
                           spec_.policy().micro_batch_tokens());
  wire::BackwardRequest request = LossSettings(spec_);
  request.set_live_targets(static_cast<int64_t>(SizeOf(mini_batch, spec_).tokens));
  request.set_find_non_finite(non_finite_.wants_search());
  if (step.updates.empty()) *request.mutable_drills() = context_.DrillsFor("policy", step.number);
  RH_ASSIGN(const auto replies, sampler_.Await(context_.models.policy.Scatter(
                                    Policy::kBackward, batch.Requests(request))));

  Update& update = step.updates.emplace_back();
  std::vector<wire::LogProbs> logprobs;
  for (const wire::BackwardReply& reply : replies) {
    update.pg_loss += reply.pg_loss();
    update.kl_loss += reply.kl_loss();
    update.clip_fraction += reply.clip_fraction();
    update.ppo_kl += reply.ppo_kl();
    update.entropy += reply.entropy();
    logprobs.push_back(reply.logprobs());
    step.NoteMemory("train", reply.memory().peak_bytes());
  }
  if (spec_.log().gradients()) RH_TRY(LogGradient());
  RH_TRY(ApplyGradient(step, replies));
  if (!mini_batch.front().old_logprobs.empty()) return absl::OkStatus();
  return StoreLogProbs(batch, logprobs, mini_batch, &Sample::old_logprobs);
}

absl::Status Trainer::ApplyGradient(Step& step, const std::vector<wire::BackwardReply>& backward) {
  wire::UpdateRequest request;
  request.set_version(weight_version_ + 1);
  request.set_lr(step.lr);
  RH_ASSIGN(const auto results, context_.models.policy.Broadcast(Policy::kUpdate, request).Get());
  ++weight_version_;

  Job& job = context_.job;
  step.updates.back().result = results.front();
  for (const wire::UpdateReply& result : results) {
    step.NoteMemory("train", result.memory().peak_bytes());
    step.NoteMemory("held", result.memory().held_bytes());
    if (!result.unpinned().empty() && !std::exchange(warned_of_pinning_, true))
      job.Say("warning: some host buffers are pageable, and so slower: " + result.unpinned());
  }
  if (results.front().skipped()) {
    job.Say(absl::StrCat("step ", step.number, ": skipped an update whose gradient is not finite"));
    non_finite_.AddSkippedUpdate(step.number, backward);
  }
  return absl::OkStatus();
}

absl::Status Trainer::LogGradient() {
  wire::ExportRequest request;
  request.set_folder((gradients_folder_ / absl::StrCat("update-", weight_version_ + 1)).string());
  request.set_gradient(true);
  return context_.models.policy.Broadcast(Policy::kExport, request).Get().status();
}

absl::Status Trainer::Export(const std::string& folder) {
  wire::ExportRequest request;
  request.set_folder(folder);
  return context_.models.policy.Broadcast(Policy::kExport, request).Get().status();
}

}  // namespace rankherd
