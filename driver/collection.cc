#include "driver/collection.h"

#include <algorithm>

#include "common/random.h"
#include "common/status.h"
#include "driver/mesh_calls.h"
#include "plan/gangs.h"

namespace rankherd {

Collection::Collection(const GrpoContext& context, Order order, int64_t weight_version)
    : context_(context),
      step_(order.step),
      scoring_phase_(order.scoring_phase),
      budget_(order.budget),
      group_size_(order.group_size),
      overlaps_(std::ranges::any_of(context.spec.reward(), &v1::JobSpec::Reward::has_python)),
      batch_{.prompts = std::move(order.prompts)},
      running_(batch_.prompts.size(), group_size_),
      generation_(Generate(order, weight_version)) {}

Future<std::vector<wire::GenerateReply>> Collection::Generate(const Order& order,
                                                              int64_t weight_version) {
  wire::GenerateRequest request;
  request.set_weight_version(weight_version);
  request.set_announce(overlaps_);
  *request.mutable_drills() = order.drills;
  *request.mutable_sampling() = order.sampling;
  for (int index = 0; index < std::ssize(batch_.prompts); ++index) {
    const Prompt& prompt = batch_.prompts[index];
    request.add_prompts()->mutable_tokens()->Add(prompt.tokens.begin(), prompt.tokens.end());
    for (int number = 0; number < group_size_; ++number) {
      wire::GenerateRequest::Sequence& sequence = *request.add_sequences();
      sequence.set_prompt(index);
      sequence.set_random_stream(
          RandomBits({static_cast<uint64_t>(context_.spec.seed()), static_cast<uint64_t>(step_),
                      static_cast<uint64_t>(prompt.row), (order.salt << 32) + number}));
      batch_.samples.push_back(
          {.prompt = index, .number = number, .weight_version = weight_version});
    }
  }
  const Mesh mesh = RolloutMesh(context_.spec);
  first_samples_.reserve(mesh.ranks());
  for (int rank = 0; rank < mesh.ranks(); ++rank)
    first_samples_.push_back(FirstSequenceOf(mesh.dp_index(rank), request.sequences_size(), mesh));
  return context_.models.rollout.Scatter(Rollout::kGenerate, SplitSequences(request, mesh));
}

std::span<Sample> Collection::Group(int index) {
  return std::span(batch_.samples).subspan(int64_t{index} * group_size_, group_size_);
}

// A response may come twice: early, and then with its log-probs.
void Collection::Take(int rank, wire::Completion& completion) {
  Sample& sample = batch_.samples.at(first_samples_[rank] + completion.sequence());
  if (sample.completion.tokens().empty() && --running_[sample.prompt] == 0)
    ended_.push_back(sample.prompt);
  sample.completion.Swap(&completion);
}

absl::Status Collection::Advance() {
  if (!overlaps_ || has_responses_) return absl::OkStatus();
  RH_ASSIGN(auto news, generation_.TakeEarly<wire::Finished>());
  for (auto& [rank, finished] : news) {
    for (wire::Completion& completion : *finished.mutable_completions()) Take(rank, completion);
  }
  // The rewards serve one request at a time, and only a large one fills their pools.
  const bool busy = !scorings_.empty() && !scorings_.back().reply.WaitFor(absl::ZeroDuration());
  return busy ? absl::OkStatus() : ScoreEndedGroups();
}

absl::Status Collection::AwaitResponses() {
  if (has_responses_) return absl::OkStatus();
  while (overlaps_ && !generation_.WaitFor(kAdvancePeriod)) {
    RH_TRY(Advance());
    RH_TRY(StoreScores(/*wait=*/false));
  }
  RH_ASSIGN(auto replies, generation_.Get());
  has_responses_ = true;
  for (int rank = 0; rank < std::ssize(replies); ++rank) {
    batch_.peak_bytes = std::max(batch_.peak_bytes, replies[rank].memory().peak_bytes());
    for (wire::Completion& completion : *replies[rank].mutable_completions())
      Take(rank, completion);
  }
  // Another batch may come before AwaitScores(), and the rewards count failures for one at a time.
  return overlaps_ ? ScoreEndedGroups() : absl::OkStatus();
}

absl::StatusOr<Batch> Collection::AwaitScores(const Drills& drills) {
  RH_TRY(ScoreEndedGroups(drills));
  RH_TRY(StoreScores(/*wait=*/true));
  return std::move(batch_);
}

absl::Status Collection::ScoreEndedGroups(const Drills& drills) {
  if (ended_.empty() && drills.empty()) return absl::OkStatus();
  std::ranges::sort(ended_);
  std::vector<std::span<const int32_t>> responses;
  for (const int index : ended_) {
    for (const Sample& sample : Group(index)) {
      // Not every stop token is marked as special, which decoding would leave out.
      const std::span<const int32_t> tokens = sample.completion.tokens();
      responses.push_back(tokens.first(tokens.size() - (sample.completion.stopped() ? 1 : 0)));
    }
  }
  RH_ASSIGN(const std::vector<std::string> texts, context_.inputs.Decode(responses));

  wire::ScoreRequest request;
  *request.mutable_drills() = drills;
  request.set_budget(budget_.id);
  request.set_budget_samples(budget_.samples);
  request.set_step(step_);
  request.set_total_steps(context_.total_steps);
  auto text = texts.begin();
  for (const int index : ended_) {
    wire::ScoreRequest::Group& group = *request.add_groups();
    group.set_row(batch_.prompts[index].row);
    group.set_answer(batch_.prompts[index].answer);
    group.set_context_json(batch_.prompts[index].context_json);
    for (Sample& sample : Group(index)) {
      sample.text = *text++;
      wire::ScoreRequest::Response& response = *group.add_responses();
      response.set_text(sample.text);
      *response.mutable_tokens() = sample.completion.tokens();
    }
  }
  scorings_.push_back(
      {std::exchange(ended_, {}), context_.reward.Call(0, Reward::kScore, request)});
  return absl::OkStatus();
}

absl::Status Collection::StoreScores(bool wait) {
  while (!scorings_.empty() && (wait || scorings_.front().reply.WaitFor(absl::ZeroDuration()))) {
    absl::StatusOr<wire::ScoreReply> reply = scorings_.front().reply.Get();
    if (!reply.ok()) {
      // The error is then the same however early it came.
      context_.job.SetPhase(step_, scoring_phase_);
      return reply.status();
    }
    auto score = reply->mutable_scores()->begin();
    for (const int index : scorings_.front().groups) {
      for (Sample& sample : Group(index)) {
        sample.score.Swap(&*score++);
        sample.reward = sample.score.total();
      }
    }
    scorings_.pop_front();
  }
  return absl::OkStatus();
}

}  // namespace rankherd
