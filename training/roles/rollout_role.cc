#include "training/roles/rollout_role.h"

#include <algorithm>

#include "common/actor_names.h"
#include "common/random.h"
#include "common/status.h"
#include "common/text.h"
#include "job/gangs.h"
#include "rankherd/progress.h"
#include "training/roles/mesh_calls.h"

namespace rankherd {
namespace {

// This struct maps a completion from one rank back to its position in the whole generation request.
struct SequencePlaces {
  int IndexOf(int rank, const wire::Completion& drawn) const {
    return FirstSequenceOf(mesh.dp_index(rank), sequences, mesh) + drawn.sequence();
  }

  Completion Read(int rank, const wire::Completion& drawn) const {
    return {.prompt = IndexOf(rank, drawn) / group_size,
            .number = IndexOf(rank, drawn) % group_size,
            .weight_version = weight_version,
            .tokens = {drawn.tokens().begin(), drawn.tokens().end()},
            .logprobs = {drawn.logprobs().begin(), drawn.logprobs().end()},
            .stopped = drawn.stopped()};
  }

  Mesh mesh;
  int sequences;
  int group_size;
  int64_t weight_version;
};

Generation Refused(const absl::Status& status) {
  return {Future<std::vector<Completion>>::Failed(status), [status] { return status; }};
}

// Returns INVALID_ARGUMENT if the images of any request reach 2 GiB, the size limit of a request.
absl::Status CheckPixels(const SharedRequests<wire::GenerateRequest>& requests) {
  for (const auto& request : requests) {
    size_t bytes = 0;
    for (const auto& [number, pixels] : request->pixels()) bytes += pixels.size();
    if (bytes < size_t{1} << 31) continue;
    return Invalid("the images for one dp index of the rollout have ",
                   Bytes(static_cast<double>(bytes)),
                   ", and may have 2 GiB; lower data.max_pixels or data.prompts_per_step");
  }
  return absl::OkStatus();
}

}  // namespace

Sampling RolloutRole::job_sampling() const {
  const v1::JobSpec::Rollout& rollout = spec_.rollout();
  return {.samples_per_prompt = spec_.grpo().samples_per_prompt(),
          .max_new_tokens = rollout.max_new_tokens(),
          .temperature = rollout.temperature(),
          .top_p = rollout.top_p(),
          .top_k = rollout.top_k(),
          .ignore_eos = rollout.ignore_eos()};
}

absl::Status RolloutRole::Sync() {
  // The last generation must end first, or the policy would wait for it inside a collective. Any
  // error of that generation is left for the caller of Generate() to see.
  if (last_generation_) last_generation_->WaitFor(absl::InfiniteDuration());
  last_generation_.reset();
  wire::WeightVersion version;
  version.set_version(policy_.version());
  const auto sent = actors_.policy.Broadcast(builtin::Policy::kSendWeights, version);
  *version.mutable_drills() = step_.DrillsFor("rollout");
  const auto loaded = actors_.rollout.Broadcast(builtin::Rollout::kLoadWeights, version);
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

absl::Status RolloutRole::Check(std::span<const Prompt> prompts, const Sampling& sampling) const {
  if (version_ < 0 || (IsColocated(spec_) && version_ != policy_.version()))
    return absl::FailedPreconditionError(
        "the rollout lacks the policy's weights; call Sync() first");
  if (prompts.empty() ||
      std::ranges::any_of(prompts, [](const Prompt& p) { return p.tokens.empty(); }))
    return absl::OutOfRangeError("generating takes at least one prompt, and none that is empty");
  for (const Prompt& prompt : prompts) RH_TRY(CheckPrompt(prompt.tokens, prompt.images, actors_));
  if (sampling.samples_per_prompt > 0 && sampling.max_new_tokens > 0 && sampling.temperature > 0 &&
      sampling.top_p > 0)
    return absl::OkStatus();
  return absl::OutOfRangeError(
      "samples_per_prompt, max_new_tokens, temperature and top_p must be above 0; top_k 1 is "
      "greedy");
}

wire::GenerateRequest RolloutRole::RequestFor(std::span<const Prompt> prompts,
                                              const Sampling& sampling) const {
  wire::GenerateRequest request;
  request.set_weight_version(version_);
  request.set_announce(sampling.announce);
  wire::Sampling& settings = *request.mutable_sampling();
  settings.set_max_new_tokens(sampling.max_new_tokens);
  settings.set_temperature(sampling.temperature);
  settings.set_top_p(sampling.top_p);
  settings.set_top_k(sampling.top_k);
  if (!sampling.ignore_eos) settings.mutable_stop_tokens()->Add(stops_.begin(), stops_.end());

  const auto step = static_cast<uint64_t>(sampling.step > 0 ? sampling.step : step_.number());
  for (int index = 0; index < std::ssize(prompts); ++index) {
    const Prompt& prompt = prompts[index];
    wire::GenerateRequest::Prompt& sent = *request.add_prompts();
    sent.mutable_tokens()->Add(prompt.tokens.begin(), prompt.tokens.end());
    for (const PromptImage& image : prompt.images) {
      AddImage(image, request.pixels_size(), 0, *sent.mutable_images());
      request.mutable_pixels()->try_emplace(request.pixels_size(), image.pixels);
      ReportProgress();
    }
    for (int number = 0; number < sampling.samples_per_prompt; ++number) {
      wire::GenerateRequest::Sequence& sequence = *request.add_sequences();
      sequence.set_prompt(index);
      sequence.set_random_stream(
          RandomBits({static_cast<uint64_t>(spec_.seed()), step, static_cast<uint64_t>(prompt.row),
                      (uint64_t{sampling.round} << 32) + number}));
    }
  }
  return request;
}

Generation RolloutRole::Generate(std::span<const Prompt> prompts, const Sampling& sampling) {
  using Completions = std::vector<Completion>;
  if (const absl::Status status = Check(prompts, sampling); !status.ok()) return Refused(status);
  RunDrills(step_.TakeDrills(kDriverRole), 0);
  wire::GenerateRequest request = RequestFor(prompts, sampling);
  *request.mutable_drills() = step_.TakeDrills("rollout");
  const SequencePlaces places = {RolloutMesh(spec_), request.sequences_size(),
                                 sampling.samples_per_prompt, version_};
  const auto requests = SplitSequences(std::move(request), places.mesh);
  if (const absl::Status status = CheckPixels(requests); !status.ok()) return Refused(status);
  const auto call = last_generation_.emplace(
      actors_.rollout.ScatterShared(builtin::Rollout::kGenerate, requests));

  const auto gather = [places, &step = step_, counts = step_.under_way()](
                          const std::vector<wire::GenerateReply>& replies) {
    Completions all(places.sequences);
    for (int rank = 0; rank < std::ssize(replies); ++rank) {
      if (counts) step.RecordPeakMemory("generate", replies[rank].memory().peak_bytes());
      for (const wire::Completion& drawn : replies[rank].completions())
        all.at(places.IndexOf(rank, drawn)) = places.Read(rank, drawn);
    }
    return all;
  };
  const auto take_ended = [places, call]() -> absl::StatusOr<Completions> {
    RH_ASSIGN(const auto news, call.TakeEarly<wire::Finished>());
    Completions ended;
    for (const auto& [rank, finished] : news) {
      for (const wire::Completion& drawn : finished.completions())
        ended.push_back(places.Read(rank, drawn));
    }
    return ended;
  };
  return {call.Then(gather), take_ended};
}

}  // namespace rankherd
