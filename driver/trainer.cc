#include "driver/trainer.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "common/random.h"
#include "common/status.h"
#include "driver/advantage.h"
#include "driver/mesh_calls.h"
#include "plan/gangs.h"

namespace rankherd {
namespace {

// The loss is token-mean: every scored token weighs the same, whatever rank it goes to.
std::vector<SampleView> WeightedViews(const Step& step, std::span<const Sample> samples) {
  double tokens = 0;
  for (const Sample& sample : samples)
    tokens += sample.scored() ? sample.completion.tokens_size() : 0;
  std::vector<SampleView> views;
  for (const Sample& sample : samples) {
    views.push_back({.prompt = step.prompts[sample.prompt].tokens,
                     .response = sample.completion.tokens(),
                     .weight = sample.scored() ? static_cast<float>(1 / tokens) : 0,
                     .advantage = static_cast<float>(sample.advantage),
                     .old_logprobs = sample.old_logprobs,
                     .ref_logprobs = sample.ref_logprobs});
  }
  return views;
}

absl::Status StoreLogProbs(const PlannedBatch& batch, std::span<const wire::LogProbs> by_rank,
                           std::span<Sample> samples, std::vector<float> Sample::* field) {
  RH_ASSIGN(auto by_sample, batch.BySample(by_rank));
  for (size_t i = 0; i < samples.size(); ++i) samples[i].*field = std::move(by_sample[i]);
  return absl::OkStatus();
}

void NoteMemory(Step& step, const std::string& name, int64_t bytes) {
  step.memory_bytes[name] = std::max(step.memory_bytes[name], bytes);
}

wire::WeightVersion Version(int64_t number) {
  wire::WeightVersion version;
  version.set_version(number);
  return version;
}

}  // namespace

void Trainer::Describe(stored::Checkpoint& state) const {
  state.set_weight_version(weight_version_);
  *state.mutable_data() = order_.Position();
}

void Trainer::Begin(const stored::Checkpoint& state) {
  weight_version_ = state.weight_version();
  order_.Seek(state.data());
}

absl::StatusOr<std::optional<Step>> Trainer::RunStep(
    int number, absl::FunctionRef<absl::StatusOr<bool>()> go_on) {
  const absl::Time start = absl::Now();
  Step step = {.number = number};
  bool given_up = false;
  const auto phase = [&](std::string_view name, const std::string& timing,
                         auto run) -> absl::Status {
    RH_ASSIGN(const bool wanted, go_on());
    given_up = !wanted;
    if (given_up) return absl::OkStatus();
    job_.SetPhase(number, name);
    const absl::Time before = absl::Now();
    absl::Status status = run();
    step.timings[timing] = absl::Now() - before;
    v1::StepReport::Span& span = step.timeline.emplace_back();
    span.set_phase(name);
    span.set_start(absl::ToDoubleSeconds(before - start));
    span.set_seconds(absl::ToDoubleSeconds(step.timings[timing]));
    return status;
  };

  RH_TRY(phase("sync", "update_weights", [&] { return SyncWeights(step); }));
  RH_TRY(phase("generate", "gen", [&] { return Generate(step); }));
  RH_TRY(phase("score", "reward", [&] { return Score(step); }));
  RH_TRY(phase("reference", "ref", [&] { return AddReferenceLogProbs(step); }));
  AddAdvantages(step);
  RH_TRY(phase("train", "old_log_prob", [&] { return AddOldLogProbs(step); }));
  RH_TRY(phase("train", "update_actor", [&] { return Train(step); }));

  if (given_up) return std::nullopt;
  step.timings["step"] = absl::Now() - start;
  return step;
}

Drills Trainer::DrillsFor(std::string_view role, int step) const {
  Drills due;
  for (const wire::Drill& drill : drills_) {
    // One such gradient is no fault, so that drill goes on.
    const bool lasts = drill.kind() == wire::Drill::NON_FINITE;
    const bool has_fired = drill.step() <= job_.attempt().faulted_step;
    if (drill.role() == role && (lasts ? step >= drill.step() : step == drill.step() && !has_fired))
      *due.Add() = drill;
  }
  return due;
}

absl::Status Trainer::Generate(Step& step) {
  RunDrills(DrillsFor("driver", step.number), 0);
  RH_ASSIGN(step.prompts, inputs_.Prompts(order_.Next(spec_.data().prompts_per_step())));
  wire::GenerateRequest request;
  request.set_weight_version(weight_version_);
  *request.mutable_drills() = DrillsFor("rollout", step.number);
  wire::Sampling& sampling = *request.mutable_sampling();
  sampling.set_max_new_tokens(spec_.rollout().max_new_tokens());
  sampling.set_temperature(spec_.rollout().temperature());
  sampling.set_top_p(spec_.rollout().top_p());
  sampling.set_top_k(spec_.rollout().top_k());
  if (!spec_.rollout().ignore_eos()) {
    sampling.mutable_stop_tokens()->Add(inputs_.stop_tokens().begin(), inputs_.stop_tokens().end());
  }

  for (int index = 0; index < std::ssize(step.prompts); ++index) {
    const Prompt& prompt = step.prompts[index];
    request.add_prompts()->mutable_tokens()->Add(prompt.tokens.begin(), prompt.tokens.end());
    for (int number = 0; number < spec_.grpo().samples_per_prompt(); ++number) {
      wire::GenerateRequest::Sequence& sequence = *request.add_sequences();
      sequence.set_prompt(index);
      sequence.set_random_stream(
          RandomBits({static_cast<uint64_t>(spec_.seed()), static_cast<uint64_t>(step.number),
                      static_cast<uint64_t>(prompt.row), static_cast<uint64_t>(number)}));
      step.samples.push_back({.prompt = index, .number = number});
    }
  }
  RH_ASSIGN(auto replies,
            models_.rollout.Scatter(Rollout::kGenerate, SplitSequences(request, RolloutMesh(spec_)))
                .Get());
  auto sample = step.samples.begin();
  for (wire::GenerateReply& reply : replies) {
    NoteMemory(step, "generate", reply.memory().peak_bytes());
    for (wire::Completion& completion : *reply.mutable_completions())
      (sample++)->completion.Swap(&completion);
  }
  return absl::OkStatus();
}

absl::Status Trainer::Score(Step& step) {
  std::vector<std::span<const int32_t>> responses;
  for (const Sample& sample : step.samples) {
    // Not every stop token is marked as special, which decoding would leave out.
    const std::span<const int32_t> tokens = sample.completion.tokens();
    responses.push_back(tokens.first(tokens.size() - (sample.completion.stopped() ? 1 : 0)));
  }
  RH_ASSIGN(const std::vector<std::string> texts, inputs_.Decode(responses));

  wire::ScoreRequest request;
  *request.mutable_drills() = DrillsFor("reward", step.number);
  for (size_t i = 0; i < texts.size(); ++i) {
    const Prompt& prompt = step.prompts[step.samples[i].prompt];
    wire::ScoreRequest::Item& item = *request.add_items();
    item.set_row(prompt.row);
    item.set_response(step.samples[i].text = texts[i]);
    item.set_answer(prompt.answer);
    item.set_context_json(prompt.context_json);
  }
  RH_ASSIGN(const wire::ScoreReply reply,
            reward_.Split(Reward::kScore, request, &wire::ScoreRequest::mutable_items).Get());
  for (int i = 0; i < reply.scores_size(); ++i) step.samples[i].reward = reply.scores(i);
  if (std::ranges::none_of(step.samples, &Sample::scored)) {
    job_.Say(absl::StrCat("warning: no sample of step ", step.number,
                          " got a score; does the reward return one?"));
  }
  return absl::OkStatus();
}

absl::Status Trainer::AddReferenceLogProbs(Step& step) {
  if (!models_.reference) return absl::OkStatus();
  const PlannedBatch batch(WeightedViews(step, step.samples), ReferenceMesh(spec_),
                           spec_.reference().micro_batch_tokens());
  wire::LogProbsRequest request;
  request.set_temperature(spec_.rollout().temperature());
  *request.mutable_drills() = DrillsFor("reference", step.number);
  RH_ASSIGN(const auto replies,
            models_.reference->Scatter(Reference::kLogProbs, batch.Requests(request)).Get());
  for (const wire::LogProbs& reply : replies)
    NoteMemory(step, "reference", reply.memory().peak_bytes());
  return StoreLogProbs(batch, replies, step.samples, &Sample::ref_logprobs);
}

void Trainer::AddAdvantages(Step& step) const {
  const size_t group_size = spec_.grpo().samples_per_prompt();
  for (size_t first = 0; first < step.samples.size(); first += group_size) {
    const std::span<Sample> group = std::span(step.samples).subspan(first, group_size);
    std::vector<double> rewards(group_size);
    std::ranges::transform(group, rewards.begin(), &Sample::reward);
    const std::vector<double> advantages = GroupAdvantages(rewards);
    for (size_t i = 0; i < group_size; ++i) group[i].advantage = advantages[i];
  }
}

size_t Trainer::MiniBatchSamples() const {
  const size_t prompts = spec_.grpo().has_mini_batch_prompts() ? spec_.grpo().mini_batch_prompts()
                                                               : spec_.data().prompts_per_step();
  return prompts * spec_.grpo().samples_per_prompt();
}

absl::Status Trainer::AddOldLogProbs(Step& step) {
  // With one update a step, its own forward pass gives them.
  if (MiniBatchSamples() >= step.samples.size()) return absl::OkStatus();
  const PlannedBatch batch(WeightedViews(step, step.samples), PolicyMesh(spec_),
                           spec_.policy().micro_batch_tokens());
  wire::LogProbsRequest request;
  request.set_temperature(spec_.rollout().temperature());
  RH_ASSIGN(const auto replies,
            models_.policy.Scatter(Policy::kLogProbs, batch.Requests(request)).Get());
  return StoreLogProbs(batch, replies, step.samples, &Sample::old_logprobs);
}

absl::Status Trainer::Train(Step& step) {
  for (std::span<Sample> rest = step.samples; !rest.empty();) {
    const size_t count = std::min(MiniBatchSamples(), rest.size());
    RH_TRY(TrainOn(step, rest.first(count)));
    rest = rest.subspan(count);
  }
  return non_finite_.EndStep(step.number);
}

absl::Status Trainer::TrainOn(Step& step, std::span<Sample> mini_batch) {
  const PlannedBatch batch(WeightedViews(step, mini_batch), PolicyMesh(spec_),
                           spec_.policy().micro_batch_tokens());
  wire::BackwardRequest request;
  request.set_temperature(spec_.rollout().temperature());
  request.set_clip_low(spec_.grpo().clip_low());
  request.set_clip_high(spec_.grpo().clip_high());
  request.set_kl_coef(spec_.grpo().kl_coef());
  request.set_find_non_finite(non_finite_.wants_search());
  if (step.updates.empty()) *request.mutable_drills() = DrillsFor("policy", step.number);
  RH_ASSIGN(const auto replies,
            models_.policy.Scatter(Policy::kBackward, batch.Requests(request)).Get());
  if (spec_.log().gradients()) RH_TRY(LogGradient());
  RH_ASSIGN(const auto results,
            models_.policy.Broadcast(Policy::kUpdate, Version(weight_version_ + 1)).Get());
  ++weight_version_;

  Update& update = step.updates.emplace_back();
  update.result = results.front();
  std::vector<wire::LogProbs> logprobs;
  for (const wire::BackwardReply& reply : replies) {
    update.pg_loss += reply.pg_loss();
    update.kl_loss += reply.kl_loss();
    update.clip_fraction += reply.clip_fraction();
    update.ppo_kl += reply.ppo_kl();
    update.entropy += reply.entropy();
    logprobs.push_back(reply.logprobs());
    NoteMemory(step, "train", reply.memory().peak_bytes());
  }
  for (const wire::UpdateReply& result : results) {
    NoteMemory(step, "train", result.memory().peak_bytes());
    NoteMemory(step, "held", result.memory().held_bytes());
    if (!result.unpinned().empty() && !std::exchange(warned_of_pinning_, true))
      job_.Say("warning: some host buffers are pageable, and so slower: " + result.unpinned());
  }
  if (update.result.skipped()) {
    job_.Say(
        absl::StrCat("step ", step.number, ": skipped an update whose gradient is not finite"));
    non_finite_.AddSkippedUpdate(step.number, replies);
  }
  if (!mini_batch.front().old_logprobs.empty()) return absl::OkStatus();
  return StoreLogProbs(batch, logprobs, mini_batch, &Sample::old_logprobs);
}

absl::Status Trainer::LogGradient() {
  wire::ExportRequest request;
  request.set_folder((gradients_folder_ / absl::StrCat("update-", weight_version_ + 1)).string());
  request.set_gradient(true);
  return models_.policy.Broadcast(Policy::kExport, request).Get().status();
}

absl::Status Trainer::SyncWeights(Step& step) {
  wire::WeightVersion version = Version(weight_version_);
  const auto sent = models_.policy.Broadcast(Policy::kSendWeights, version);
  *version.mutable_drills() = DrillsFor("rollout", step.number);
  const auto loaded = models_.rollout.Broadcast(Rollout::kLoadWeights, version);
  RH_TRY(AwaitAll(sent, loaded));
  for (const auto& replies : {sent.Get(), loaded.Get()}) {
    RH_TRY(replies);
    for (const wire::MemoryUse& use : *replies) NoteMemory(step, "sync", use.peak_bytes());
  }
  return absl::OkStatus();
}

absl::Status Trainer::Export(const std::string& folder) {
  wire::ExportRequest request;
  request.set_folder(folder);
  return models_.policy.Broadcast(Policy::kExport, request).Get().status();
}

}  // namespace rankherd
