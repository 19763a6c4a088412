#include "driver/sampler.h"

#include <algorithm>

#include "plan/advantage.h"
#include "plan/length_penalty.h"

namespace rankherd {

wire::Sampling Sampler::Settings() const {
  const v1::JobSpec::Rollout& rollout = context_.spec.rollout();
  wire::Sampling sampling;
  sampling.set_max_new_tokens(rollout.max_new_tokens());
  sampling.set_temperature(rollout.temperature());
  sampling.set_top_p(rollout.top_p());
  sampling.set_top_k(rollout.top_k());
  const std::vector<int32_t>& stops = context_.inputs.stop_tokens();
  if (!rollout.ignore_eos()) sampling.mutable_stop_tokens()->Add(stops.begin(), stops.end());
  return sampling;
}

absl::Status Sampler::Fill(Step& step, Phases& phases) {
  const v1::JobSpec& spec = context_.spec;
  const int wanted = spec.data().prompts_per_step();
  step.timings["update_weights"] = absl::ZeroDuration();
  if (!under_way_) RH_TRY(phases.Run("sync", "update_weights", [&] { return SyncFor(step); }));

  int missing = wanted;
  for (int round = 0; missing > 0 && round <= spec.grpo().refill_rounds(); ++round) {
    RH_TRY(phases.Run("generate", "gen", [&]() -> absl::Status {
      if (round == 0) RunDrills(context_.DrillsFor("driver", step.number), 0);
      if (!under_way_) RH_TRY(Launch(step.number, round, missing, step.number));
      return under_way_->AwaitResponses();
    }));
    RH_TRY(phases.Run("score", "reward", [&]() -> absl::Status {
      RH_ASSIGN(Batch batch,
                under_way_->AwaitScores(round == 0 ? context_.DrillsFor("reward", step.number)
                                                   : Drills()));
      under_way_.reset();
      missing -= Admit(std::move(batch), step);
      return absl::OkStatus();
    }));
  }
  std::ranges::stable_partition(step.samples, [](const Sample& sample) { return !sample.dropped; });
  position_ = order_.Position();

  if (spec.rollout().max_staleness() == 0 || step.number >= context_.total_steps)
    return absl::OkStatus();
  return phases.Run("sync", "update_weights", [&]() -> absl::Status {
    RH_TRY(SyncFor(step));
    return Launch(step.number + 1, 0, wanted, step.number);
  });
}

absl::Status Sampler::Launch(int for_step, int round, int prompts, int in_step) {
  RH_ASSIGN(std::vector<Prompt> drawn,
            context_.inputs.Prompts(Split::kTrain, order_.Next(prompts)));
  const int group_size = context_.spec.grpo().samples_per_prompt();
  Order order = {.step = for_step,
                 .prompts = std::move(drawn),
                 .group_size = group_size,
                 .sampling = Settings(),
                 // A small refill would tolerate no failure at all.
                 .budget = NewBudget(context_.spec.data().prompts_per_step() * group_size),
                 .salt = static_cast<uint64_t>(round),
                 .drills = round == 0 ? context_.DrillsFor("rollout", in_step) : Drills()};
  under_way_ = std::make_unique<Collection>(context_, std::move(order), loaded_version_);
  return absl::OkStatus();
}

int Sampler::Admit(Batch batch, Step& step) const {
  const v1::JobSpec& spec = context_.spec;
  const size_t group_size = spec.grpo().samples_per_prompt();
  step.NoteMemory("generate", batch.peak_bytes);
  int admitted = 0;
  for (size_t index = 0; index < batch.prompts.size(); ++index) {
    const std::span<Sample> group =
        std::span(batch.samples).subspan(index * group_size, group_size);
    // As in DAPO, lengths alone do not make a group worth training on.
    const bool dropped = spec.grpo().drop_equal_groups() && !RewardsDiffer(RewardsOf(group));
    admitted += dropped ? 0 : 1;
    for (Sample& sample : group) {
      sample.prompt = static_cast<int>(step.prompts.size());
      sample.dropped = dropped;
      sample.reward += LengthPenalty(sample.completion.tokens_size(), spec);
      step.samples.push_back(std::move(sample));
    }
    step.prompts.push_back(std::move(batch.prompts[index]));
  }
  return admitted;
}

absl::Status Sampler::SyncFor(Step& step) {
  RH_ASSIGN(const int64_t peak_bytes,
            Sync(step.weight_version, context_.DrillsFor("rollout", step.number)));
  step.NoteMemory("sync", peak_bytes);
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Sampler::Sync(int64_t weight_version, const Drills& drills) {
  if (under_way_) RH_TRY(under_way_->AwaitResponses());
  wire::WeightVersion version;
  version.set_version(weight_version);
  const auto sent = context_.models.policy.Broadcast(Policy::kSendWeights, version);
  *version.mutable_drills() = drills;
  const auto loaded = context_.models.rollout.Broadcast(Rollout::kLoadWeights, version);
  RH_TRY(AwaitAll(sent, loaded));
  loaded_version_ = weight_version;
  int64_t peak_bytes = 0;
  for (const auto& replies : {sent.Get(), loaded.Get()}) {
    RH_TRY(replies);
    for (const wire::MemoryUse& use : *replies) peak_bytes = std::max(peak_bytes, use.peak_bytes());
  }
  return peak_bytes;
}

absl::StatusOr<Batch> Sampler::Collect(Order order) {
  Collection collection(context_, std::move(order), loaded_version_);
  RH_TRY(collection.AwaitResponses());
  return collection.AwaitScores({});
}

}  // namespace rankherd
