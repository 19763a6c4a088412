#include "training/roles/rollout_role.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "batch/batch_images.h"
#include "batch/stop_strings.h"
#include "common/actor_names.h"
#include "common/log.h"
#include "common/random.h"
#include "common/status.h"
#include "common/text.h"
#include "job/gangs.h"
#include "rankherd/progress.h"
#include "training/recovery/progress_keeper.h"

namespace rankherd {
namespace {

using Completions = std::vector<Completion>;

Completions Concatenated(std::vector<Completions> by_prompt) {
  Completions all;
  for (Completions& group : by_prompt) std::ranges::move(group, std::back_inserter(all));
  return all;
}

Generation Refused(const absl::Status& reason, size_t prompts) {
  const auto refused = Future<Completions>::Failed(reason);
  return {refused, std::vector(prompts, refused), [refused] { return refused.Get(); }};
}

// Returns a function that adds the samples of one of `prompts` to `log`, unless that is null.
GenerationService::OnEnd RoutingLogger(RoutingLog* log, std::span<const Prompt> prompts) {
  std::vector<SharedPrefix> prefixes;
  if (log != nullptr) std::ranges::transform(prompts, std::back_inserter(prefixes), PrefixOf);
  return [log, prefixes](int index, const std::vector<GenerationService::Drawn>& group) {
    if (log == nullptr) return;
    std::vector<const wire::Completion*> samples;
    samples.reserve(group.size());
    for (const GenerationService::Drawn& drawn : group) samples.push_back(&drawn.completion);
    log->Add(*prefixes[index], samples);
  };
}

}  // namespace

wire::Sampling SettingsOf(const Sampling& sampling, const std::vector<int32_t>& stop_tokens) {
  wire::Sampling settings;
  settings.set_max_new_tokens(sampling.max_new_tokens);
  settings.set_temperature(sampling.temperature);
  settings.set_top_p(sampling.top_p);
  settings.set_top_k(sampling.top_k);
  settings.set_min_p(sampling.min_p);
  settings.mutable_stop_strings()->Add(sampling.stop.begin(), sampling.stop.end());
  if (!sampling.ignore_eos)
    settings.mutable_stop_tokens()->Add(stop_tokens.begin(), stop_tokens.end());
  return settings;
}

Sampling SamplingOf(const v1::JobSpec& spec) {
  const v1::JobSpec::Rollout& rollout = spec.rollout();
  return {.samples_per_prompt = spec.grpo().samples_per_prompt(),
          .max_new_tokens = rollout.max_new_tokens(),
          .temperature = rollout.temperature(),
          .top_p = rollout.top_p(),
          .top_k = rollout.top_k(),
          .ignore_eos = rollout.ignore_eos(),
          .min_p = rollout.min_p(),
          .stop = {rollout.stop().begin(), rollout.stop().end()}};
}

// Draining also empties the prefix cache. So what follows a Sync() never depends on what came
// before it, which a job that has recovered would not have in its cache.
absl::Status RolloutRole::Sync() {
  service_.Drain();
  return SendWeights();
}

absl::Status RolloutRole::SyncInFlight() {
  service_.MakeRoom();
  RH_TRY(SendWeights());
  service_.ForgetConversations();
  // A step of an asynchronous job may make no request, and so must inject its drills here.
  RunDrills(step_.TakeDrills(kDriverRole), 0);
  wire::StepRequest request;
  *request.mutable_drills() = step_.TakeDrills("rollout");
  if (request.drills().empty()) return absl::OkStatus();
  return service_.actors().Broadcast(builtin::Rollout::kStep, request).Get().status();
}

absl::Status RolloutRole::SendWeights() {
  wire::WeightVersion version;
  version.set_version(policy_.version());
  const auto sent = actors_.policy().ranks.Broadcast(builtin::TrainedModel::kSendWeights, version);
  *version.mutable_drills() = step_.DrillsFor("rollout");
  const auto loaded = service_.actors().Broadcast(builtin::Rollout::kLoadWeights, version);
  RH_TRY(AwaitAll(sent, loaded));
  version_ = version.version();
  for (const auto& replies : {sent.Get(), loaded.Get()}) {
    RH_TRY(replies);
    for (const wire::MemoryUse& use : *replies) {
      if (step_.under_way()) step_.RecordPeakMemory("sync", use.peak_bytes());
    }
  }
  return absl::OkStatus();
}

absl::Status RolloutRole::SendTokenTexts() {
  if (has_token_texts_) return absl::OkStatus();
  RH_ASSIGN(std::vector<std::string> texts, inputs_.TokenTexts());
  service_.SetTokenTexts(std::move(texts));
  has_token_texts_ = true;
  return absl::OkStatus();
}

void RolloutRole::EndStep() {
  if (version_ >= 0) step_.RecordPeakMemory("generate", service_.TakePeakBytes());
}

absl::Status RolloutRole::Check(std::span<const Prompt> prompts, const Sampling& sampling) const {
  if (version_ < 0 || (IsColocated(spec_) && version_ != policy_.version()))
    return absl::FailedPreconditionError(
        "the rollout lacks the policy's weights; call Sync() first");
  if (prompts.empty() ||
      std::ranges::any_of(prompts, [](const Prompt& p) { return p.tokens.empty(); }))
    return absl::OutOfRangeError("generating takes at least one prompt, and none that is empty");
  for (const Prompt& prompt : prompts)
    RH_TRY(CheckPrompt(prompt.tokens, prompt.images, actors_.policy().config));
  if (!AreStopStrings(sampling.stop))
    return absl::OutOfRangeError(absl::StrCat("`stop` may have ", kStopStringLimits));
  if (std::isnan(sampling.min_p) || sampling.min_p < 0 || sampling.min_p > 1)
    return absl::OutOfRangeError("min_p must be from 0 to 1");
  if (sampling.samples_per_prompt > 0 && sampling.max_new_tokens > 0 && sampling.temperature > 0 &&
      sampling.top_p > 0)
    return absl::OkStatus();
  return absl::OutOfRangeError(
      "samples_per_prompt, max_new_tokens, temperature and top_p must be above 0; top_k 1 is "
      "greedy");
}

absl::StatusOr<GenerationService::Batch> RolloutRole::BatchFor(std::span<const Prompt> prompts,
                                                               const Sampling& sampling) {
  RH_TRY(Check(prompts, sampling));
  RunDrills(step_.TakeDrills(kDriverRole), 0);
  if (!sampling.stop.empty()) RH_TRY(SendTokenTexts());

  GenerationService::Batch batch = {
      .requests = {}, .conversation = sampling.conversation, .drills = step_.TakeDrills("rollout")};
  const auto step = static_cast<uint64_t>(sampling.step > 0 ? sampling.step : step_.number());
  for (const Prompt& prompt : prompts) {
    wire::GenerationRequest& request = batch.requests.emplace_back();
    request.mutable_tokens()->Add(prompt.tokens.begin(), prompt.tokens.end());
    for (const PromptImage& image : prompt.images) {
      AddImage(image, request.pixels_size(), 0, *request.mutable_images());
      request.add_pixels(image.pixels);
      ReportProgress();
    }
    *request.mutable_sampling() = SettingsOf(sampling, inputs_.stop_tokens());
    request.mutable_sampling()->set_reports_routing(context_.routing != nullptr &&
                                                    step_.under_way());
    request.set_retain(sampling.conversation != 0);
    for (int number = 0; number < sampling.samples_per_prompt; ++number) {
      request.add_random_streams(
          RandomBits({static_cast<uint64_t>(spec_.seed()), step, static_cast<uint64_t>(prompt.row),
                      (uint64_t{sampling.round} << 32) + number}));
    }
  }
  return batch;
}

void RolloutRole::Recall(const std::vector<std::string>& keys, GenerationService::Batch& batch) {
  const auto is_kept = [&](const std::string& key) { return context_.kept->Has(key); };
  // The bits of a completion depend on what shared its passes. So a reproducible batch that was
  // interrupted is generated again as a whole.
  if (!batch.drills.empty() || (batch.reproducible && !std::ranges::all_of(keys, is_kept))) return;
  for (int index = 0; index < std::ssize(keys); ++index) {
    if (const auto kept = context_.kept->Take(keys[index]))
      batch.recalled[index].assign(kept->completions().begin(), kept->completions().end());
  }
  if (batch.reproducible && batch.recalled.size() < keys.size()) batch.recalled.clear();
}

void RolloutRole::KeepProgress(const std::vector<std::string>& keys,
                               GenerationService::Batch& batch) {
  for (int index = 0; index < std::ssize(keys); ++index) {
    if (batch.recalled.contains(index)) continue;
    BegunSamples begun = context_.kept->TakeBegun(keys[index]);
    const auto keeper = std::make_shared<ProgressKeeper>(*context_.kept, step_.number(),
                                                         keys[index], begun, absl::Now());
    batch.on_progress[index] = [keeper](const wire::Completion& piece, bool has_ended) {
      keeper->Add(piece, has_ended, absl::Now());
    };
    if (begun.empty()) continue;
    int64_t tokens = 0;
    for (const auto& [sample, so_far] : begun) tokens += so_far.completion.tokens_size();
    RH_LOG(kInfo, "an interrupted group goes on from the ", Count(tokens, "token"), " that it had");
    batch.begun[index] = std::move(begun);
  }
}

std::vector<Future<Completions>> RolloutRole::Launch(GenerationService::Batch batch,
                                                     std::span<const Prompt> prompts) {
  if (!step_.under_way()) return service_.Submit(std::move(batch));
  std::vector<std::string> keys;
  std::vector<uint64_t> prompt_keys;
  // An asynchronous job also trains on samples from earlier versions of the weights.
  const std::string version = IsAsynchronous(spec_) ? "" : absl::StrCat(version_);
  for (size_t i = 0; i < prompts.size(); ++i) {
    prompt_keys.push_back(SamplerGap::KeyOfPrompt(prompts[i].tokens, prompts[i].images));
    if (context_.kept != nullptr)
      keys.push_back(KeptSamples::KeyOf({version, batch.requests[i].SerializeAsString()}));
    ReportProgress();
  }
  if (context_.kept != nullptr) Recall(keys, batch);
  if (context_.kept != nullptr && !batch.reproducible) KeepProgress(keys, batch);
  const GenerationService::OnEnd log_routing = RoutingLogger(context_.routing, prompts);
  for (const auto& [index, completions] : batch.recalled) {
    std::vector<GenerationService::Drawn> group;
    for (const wire::Completion& completion : completions) group.push_back({completion});
    log_routing(index, group);
  }
  batch.on_end = [&gap = context_.gap, kept = context_.kept, step = step_.number(), keys,
                  prompt_keys, log_routing,
                  temperature = batch.requests.front().sampling().temperature()](
                     int index, const std::vector<GenerationService::Drawn>& group) {
    log_routing(index, group);
    wire::KeptResult result;
    for (const auto& [completion, replica] : group) {
      if (kept != nullptr) *result.add_completions() = completion;
      if (!replica || completion.versions_size() > 1) continue;
      gap.AddSampled(SamplerGap::KeyOfResponse(prompt_keys[index], completion.tokens()),
                     {*replica, completion.versions(0).version(), temperature},
                     {completion.logprobs().begin(), completion.logprobs().end()});
    }
    if (kept == nullptr) return;
    result.set_key(keys[index]);
    kept->Keep(step, std::move(result));
  };
  return service_.Submit(std::move(batch));
}

Generation RolloutRole::Generate(std::span<const Prompt> prompts, const Sampling& sampling) {
  absl::StatusOr<GenerationService::Batch> batch = BatchFor(prompts, sampling);
  if (!batch.ok()) return Refused(batch.status(), prompts.size());
  const auto ended = std::make_shared<Mailbox<Completion>>();
  if (sampling.announce) batch->ended = ended;
  batch->reproducible = !IsAsynchronous(spec_);
  const std::vector<Future<Completions>> by_prompt = Launch(*std::move(batch), prompts);
  return {AllOf(by_prompt).Then(Concatenated), by_prompt,
          [ended] { return ended->TakeWithin(absl::ZeroDuration()); }};
}

Generation RolloutRole::RunEpisodes(std::span<const Prompt> prompts, const Sampling& sampling,
                                    const std::optional<FailureBudget>& budget) {
  absl::StatusOr<GenerationService::Batch> batch = BatchFor(prompts, sampling);
  absl::Status refusal = batch.status();
  if (episodes_ == nullptr)
    refusal.Update(Invalid("the driver asks for episodes, and the job has no `episode`"));
  if (std::ranges::any_of(prompts, [](const Prompt& one) { return one.context_json.empty(); }))
    refusal.Update(absl::OutOfRangeError("an episode needs a prompt from the job's data"));
  // Any of a program's requests may have stop strings.
  if (spec_.episode().has_program()) refusal.Update(SendTokenTexts());
  if (!refusal.ok()) return Refused(refusal, prompts.size());
  const std::vector<Future<Completions>> by_prompt =
      episodes_->Run(prompts, *std::move(batch), sampling.step > 0 ? sampling.step : step_.number(),
                     version_, budget);
  return {AllOf(by_prompt).Then(Concatenated), by_prompt, [] { return Completions(); }};
}

Future<Completions> RolloutRole::Submit(const Prompt& prompt, const Sampling& sampling) {
  absl::StatusOr<GenerationService::Batch> batch = BatchFor({&prompt, 1}, sampling);
  if (!batch.ok()) return Future<Completions>::Failed(batch.status());
  batch->requests.front().set_retain(true);
  return Launch(*std::move(batch), {&prompt, 1}).front();
}

}  // namespace rankherd
