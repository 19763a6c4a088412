#include "training/conversations/episode_role.h"

#include <algorithm>
#include <array>
#include <utility>

#include "common/actor_names.h"
#include "common/status.h"
#include "job/gangs.h"
#include "training/roles/failure_counts.h"

namespace rankherd {
namespace {

std::vector<Turn> TurnsOf(const wire::Episode& episode) {
  std::vector<Turn> turns;
  for (const wire::Episode::Turn& turn : episode.turns()) {
    Prefix prompt;
    if (turn.continues()) {
      prompt.tokens = turns.back().prompt.tokens;
      std::ranges::copy(turns.back().completion.tokens, std::back_inserter(prompt.tokens));
    }
    std::ranges::copy(turn.tokens(), std::back_inserter(prompt.tokens));
    for (const wire::Image& image : turn.images()) {
      prompt.images.push_back(
          {image.start(), image.rows(), image.columns(), episode.pixels().at(image.number())});
    }
    turns.push_back({std::move(prompt), CompletionOf(turn.completion(), /*prompt=*/0)});
  }
  return turns;
}

// Returns the turns' completions as one. `version` is the version of an episode without a turn.
Completion JoinTurns(const std::vector<Turn>& turns, bool truncated, int64_t version) {
  Completion all = {.weight_version = version};
  for (const auto& [prompt, own] : turns) {
    all.weight_version = &own == &turns.front().completion
                             ? own.weight_version
                             : std::min(all.weight_version, own.weight_version);
    std::ranges::copy(own.tokens, std::back_inserter(all.tokens));
    std::ranges::copy(own.logprobs, std::back_inserter(all.logprobs));
    std::ranges::copy(own.versions, std::back_inserter(all.versions));
    all.cached_tokens += own.cached_tokens;
    all.stop_string = truncated ? "" : own.stop_string;
  }
  all.stopped = !truncated && all.stop_string.empty();
  return all;
}

std::vector<Completion> CompletionsOf(const wire::FromHost& answer, int prompt, int64_t version,
                                      RoutingLog* routing) {
  std::vector<Completion> completions;
  SharedPrefix shared;
  for (const wire::Episode& found : answer.episodes().episodes()) {
    const std::vector<Turn> turns = TurnsOf(found);
    for (int i = 0; routing != nullptr && i < found.turns_size(); ++i) {
      // Only a turn that ends a sequence is trained on by itself.
      if (i + 1 == found.turns_size() || !Extends(turns[i + 1], turns[i]))
        routing->Add(turns[i].prompt, std::array{&found.turns(i).completion()});
    }
    Episode episode = {.sequences = MergeTurns(turns),
                       .messages_json = found.messages_json(),
                       .reply = found.reply(),
                       .context_json = found.context_json(),
                       .length = found.length(),
                       .turns = found.turns_size(),
                       .tool_calls = found.tool_calls(),
                       .tool_errors = found.tool_errors(),
                       .reward_name = found.reward_name(),
                       .failure = found.failure()};
    if (found.has_reward()) episode.reward = found.reward();
    for (const Turn& turn : turns) episode.prompt_tokens += std::ssize(turn.prompt.tokens);
    for (Sequence& sequence : episode.sequences) {
      const Prefix& own = *sequence.prefix;
      if (shared != nullptr && own.tokens == shared->tokens && own.images == shared->images)
        sequence.prefix = shared;
      shared = sequence.prefix;
    }
    Completion& completion = completions.emplace_back(JoinTurns(turns, found.truncated(), version));
    completion.prompt = prompt;
    completion.number = static_cast<int>(completions.size()) - 1;
    completion.episode = std::make_shared<const Episode>(std::move(episode));
  }
  return completions;
}

}  // namespace

absl::Status AttachEpisodes(ConversationLink& link, const v1::JobSpec& spec,
                            const JobInputs& inputs) {
  return link
      .Attach({{"chat", inputs.ChatSettings(spec)},
               {"episodes",
                {{"max_turns", spec.episode().max_turns()},
                 {"concurrency", spec.episode().concurrency()},
                 {"max_prompt_tokens", spec.data().max_prompt_tokens()},
                 {"context_tokens", LongestSequence(spec) + 1}}}})
      .status();
}

void KeepEpisodesUpTo(int step, int64_t version, ConversationLink& link) {
  wire::ToHost message;
  message.mutable_forget_after()->set_step(step);
  message.mutable_forget_after()->set_version(version);
  link.Tell(std::move(message));
}

EpisodeRole::EpisodeRole(const RoleContext& context, std::unique_ptr<ConversationLink> link,
                         GenerationService& service, double epochs_per_step)
    : context_(context),
      service_(service),
      link_(std::move(link)),
      epochs_per_step_(epochs_per_step) {
  link_->Supply(service);
}

void EpisodeRole::BeginStep(int step) {
  // The first step of a driver takes over what the driver before it left.
  if (!std::exchange(has_begun_a_step_, true)) return;
  // The step before may have to be repeated too, until its snapshot is stored.
  wire::ToHost message;
  message.set_forget_before(step - 1 - context_.spec.rollout().max_staleness());
  link_->Tell(std::move(message));
}

std::vector<Future<std::vector<Completion>>> EpisodeRole::Run(
    std::span<const Prompt> prompts, GenerationService::Batch batch, int scored_step,
    int64_t version, const std::optional<FailureBudget>& budget) {
  const int samples = static_cast<int>(prompts.size()) * batch.requests[0].random_streams_size();
  const auto on_failure = [budget = budget.value_or(FailureBudget(samples)),
                           share = context_.spec.episode().max_failures()](v1::Error error) {
    const int failures = budget.CountFailure(FailureBudget::kEpisodes);
    if (failures <= ToleratedFailures(share, budget)) return absl::OkStatus();
    ExplainBudget(error, failures, share, budget);
    BlameActor(error, kConversationRole, /*rank=*/0, "an episode");
    return ToStatus(error);
  };
  link_->Inject(context_.step.TakeDrills(kConversationRole));

  std::vector<Future<std::vector<Completion>>> futures;
  for (int index = 0; index < std::ssize(prompts); ++index) {
    wire::ToHost message;
    wire::EpisodeGroup& group = *message.mutable_start();
    group.set_row(prompts[index].row);
    group.set_context_json(prompts[index].context_json);
    *group.mutable_request() = std::move(batch.requests[index]);
    // An asynchronous job also trains on episodes from earlier versions of the weights.
    group.set_key(KeptSamples::KeyOf(
        {IsAsynchronous(context_.spec) ? "" : absl::StrCat(version), group.SerializeAsString()}));
    group.set_step(context_.step.number());
    group.set_scored_step(scored_step);
    group.set_total_steps(context_.step.total_steps());
    group.set_epochs_per_step(epochs_per_step_);
    futures.push_back(
        link_->Ask(std::move(message), on_failure)
            .Then([index, version, routing = context_.routing](const wire::FromHost& answer) {
              return CompletionsOf(answer, index, version, routing);
            }));
  }
  service_.Expect(futures, batch.drills);
  return futures;
}

}  // namespace rankherd
