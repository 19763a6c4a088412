#include "recipes/rl/sample_collector.h"

#include <algorithm>
#include <ranges>

#include "recipes/rl/length_penalty.h"
#include "recipes/rl/rewards.h"

namespace rankherd {
namespace {

using Stage = GroupPipeline::Stage;

// This keeps the state below the size that Training::state() allows.
constexpr int kMaxSavedLaunches = 20'000;

int SavedLookahead(const nlohmann::json& state) {
  return state.contains("lookahead") && state["lookahead"].is_number()
             ? state["lookahead"].get<int>()
             : 1;
}

}  // namespace

SampleCollector::SampleCollector(Training& training, GroupPipeline& pipeline)
    : training_(training),
      spec_(training.spec()),
      pipeline_(pipeline),
      per_step_(spec_.data().prompts_per_step()),
      staleness_(spec_.rollout().max_staleness()),
      lookahead_(std::min(staleness_, SavedLookahead(training.state()))) {
  const nlohmann::json& state = training.state();
  if (!state.contains("job") || state["job"] != training.job().id()) return;
  for (const nlohmann::json& saved : state["in_flight"])
    interrupted_.emplace(saved[0], Launch{saved[0], saved[1], saved[2], saved[3]});
}

absl::Status SampleCollector::Fill(Step& step) {
  RH_TRY(training_.EnterPhase("sync", "update_weights"));
  RH_TRY(Sync());
  // A step that finds nothing in flight must wait whatever the lookahead is.
  const bool is_first = in_flight_.empty();
  has_waited_ = false;

  int missing = per_step_;
  for (int round = 0; missing > 0 && round <= spec_.grpo().refill_rounds(); ++round) {
    RH_TRY(training_.EnterPhase("generate", "gen"));
    RH_TRY(TopUp(step.number, round, missing));
    RH_TRY(AwaitGroups(Stage::kGenerated, step.number, missing));
    RH_TRY(training_.EnterPhase("score", "reward"));
    RH_ASSIGN(const std::vector<int64_t> chosen, AwaitGroups(Stage::kScored, step.number, missing));
    for (const int64_t id : chosen) {
      RH_ASSIGN(const bool is_kept, Admit(id, step));
      missing -= is_kept ? 1 : 0;
    }
  }
  std::ranges::stable_partition(step.samples, [](const Sample& sample) { return !sample.dropped; });
  if (!is_first) AdaptLookahead();
  interrupted_.clear();
  if (staleness_ > 0) SaveState();
  return absl::OkStatus();
}

absl::Status SampleCollector::Sync() {
  return staleness_ > 0 ? training_.rollout().SyncInFlight() : training_.rollout().Sync();
}

absl::Status SampleCollector::TopUp(int step, int round, int missing) {
  Dataset& data = training_.data();
  const int64_t rows = data.size(Dataset::Split::kTrain);
  const int64_t later_steps = std::min(lookahead_, training_.total_steps() - step);
  const int64_t due = std::min<int64_t>(int64_t{step} + staleness_, training_.total_steps());
  // If groups were trained in the order of their launch, the one at `place` would fall into the
  // step `step + place / per_step_`.
  for (int64_t place = per_step_ - missing + std::ssize(in_flight_);
       place < (later_steps + 1) * per_step_;) {
    int64_t drawn = data.drawn();
    RH_ASSIGN(std::vector<Prompt> prompts,
              data.Reserve(static_cast<int>(per_step_ - place % per_step_)));
    Sampling sampling = training_.rollout().job_sampling();
    sampling.step = static_cast<int>(step + place / per_step_);
    sampling.round = round;
    // The reward failure budget is sized for a full step. A budget sized for a small refill round
    // would tolerate no failure at all.
    const FailureBudget budget =
        training_.rewards().NewBudget(per_step_ * sampling.samples_per_prompt);
    // The prompts that were interrupted are drawn first, and each repeats its own request.
    for (std::span<Prompt> rest = prompts; !rest.empty();) {
      Launch launch = {0, sampling.step, sampling.round, static_cast<int>(due)};
      size_t count = rest.size();
      if (const auto earlier = interrupted_.extract(rest.front().row)) {
        launch = earlier.mapped();
        count = 1;
      }
      const std::span<Prompt> part = std::exchange(rest, rest.subspan(count)).first(count);
      Sampling own = sampling;
      own.step = launch.step;
      own.round = launch.round;
      const std::vector<int64_t> ids = pipeline_.Launch({part.begin(), part.end()}, own, budget);
      for (size_t i = 0; i < count; ++i, ++place) {
        in_flight_[ids[i]] = {.due = launch.due, .epoch = drawn++ / rows};
        (launches_[ids[i]] = launch).row = part[i].row;
      }
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int64_t>> SampleCollector::AwaitGroups(Stage stage, int step,
                                                                  int count) {
  const auto keys = std::views::keys(in_flight_);
  const std::vector<int64_t> ids(keys.begin(), keys.end());
  for (pipeline_.Poll();; has_waited_ = true) {
    std::vector<GroupInFlight> groups;
    groups.reserve(in_flight_.size());
    for (const auto& [id, group] : in_flight_)
      groups.emplace_back(group).ready = pipeline_.HasReached(id, stage);
    const auto indices = ChooseGroups(groups, step, count, per_step_);
    if (indices && pipeline_.status().ok()) {
      std::vector<int64_t> chosen;
      for (const size_t index : *indices) chosen.push_back(ids[index]);
      return chosen;
    }
    RH_ASSIGN(const bool goes_on, pipeline_.Advance(stage));
    if (!goes_on) return std::vector<int64_t>();
  }
}

absl::StatusOr<bool> SampleCollector::Admit(int64_t id, Step& step) {
  in_flight_.erase(id);
  launches_.erase(id);
  auto [prompt, samples] = pipeline_.Take(id);
  RH_TRY(training_.data().Consume(prompt));
  // As in DAPO's dynamic sampling, the rewards are compared before the length penalty is added, so
  // differences in length alone do not keep a group.
  const bool dropped = spec_.grpo().drop_equal_groups() && !RewardsDiffer(RewardsOf(samples));
  for (Sample& sample : samples) {
    sample.completion.prompt = static_cast<int>(step.prompts.size());
    sample.dropped = dropped;
    sample.masked = spec_.grpo().mask_truncated() && sample.is_truncated();
    sample.reward += LengthPenalty(sample.spent_tokens(), spec_);
    step.samples.push_back(std::move(sample));
  }
  step.prompts.push_back(std::move(prompt));
  return !dropped;
}

// Looking further ahead keeps the policy busy, but makes its samples staler.
void SampleCollector::AdaptLookahead() {
  const auto is_ready = [&](int64_t id) { return pipeline_.HasReached(id, Stage::kScored); };
  if (has_waited_) {
    lookahead_ = std::min(lookahead_ + 1, staleness_);
  } else if (std::ranges::count_if(std::views::keys(in_flight_), is_ready) >= per_step_) {
    lookahead_ = std::max(lookahead_ - 1, 1);
  }
}

void SampleCollector::SaveState() {
  nlohmann::json in_flight = nlohmann::json::array();
  for (const auto& [id, launch] : std::views::take(launches_, kMaxSavedLaunches))
    in_flight.push_back({launch.row, launch.step, launch.round, launch.due});
  training_.state() = {
      {"lookahead", lookahead_}, {"job", training_.job().id()}, {"in_flight", in_flight}};
}

}  // namespace rankherd
