// One batch of responses on its way, from the request for them to their scores.
//
// Python rewards get each prompt's responses as soon as the last of them has ended, so they work
// while the others are generated.
#pragma once

#include <deque>
#include <vector>

#include "driver/context.h"
#include "driver/step.h"

namespace rankherd {

// How long the driver waits for a call before it looks after a collection again.
inline constexpr absl::Duration kAdvancePeriod = absl::Milliseconds(20);

// A reward's `max_failures` is a share of `samples`. Consecutive batches may share a budget.
struct FailureBudget {
  int64_t id = 0;
  int samples = 0;
};

struct Order {
  int step = 0;
  std::vector<Prompt> prompts;
  int group_size = 0;
  wire::Sampling sampling;
  FailureBudget budget = {};
  // Tells apart the random numbers of batches that may have a step and a row in common.
  uint64_t salt = 0;
  Drills drills = {};
  std::string_view scoring_phase = "score";
};

struct Batch {
  std::vector<Prompt> prompts;
  // A prompt's samples are consecutive.
  std::vector<Sample> samples = {};
  int64_t peak_bytes = 0;
};

class Collection {
 public:
  // Starts to generate. The rollout has weights of that version.
  Collection(const GrpoContext& context, Order order, int64_t weight_version);

  // Hands what has ended to the rewards, without waiting. What the actors fail at shows later.
  absl::Status Advance();

  // Once it has returned, the rollout is free.
  absl::Status AwaitResponses();

  // Once, after AwaitResponses().
  absl::StatusOr<Batch> AwaitScores(const Drills& drills);

 private:
  struct Scoring {
    std::vector<int> groups;
    Future<wire::ScoreReply> reply;
  };

  Future<std::vector<wire::GenerateReply>> Generate(const Order& order, int64_t weight_version);
  void Take(int rank, wire::Completion& completion);
  absl::Status ScoreEndedGroups(const Drills& drills = {});
  absl::Status StoreScores(bool wait);
  std::span<Sample> Group(int index);

  const GrpoContext& context_;
  const int step_;
  const std::string_view scoring_phase_;
  const FailureBudget budget_;
  const int group_size_;
  const bool overlaps_;
  Batch batch_;
  // By rank: which sample its first sequence is.
  std::vector<int> first_samples_;
  // By group: the count of responses that have not ended.
  std::vector<int> running_;
  // Groups that have yet to be sent to the rewards.
  std::vector<int> ended_;
  std::deque<Scoring> scorings_;
  bool has_responses_ = false;
  Future<std::vector<wire::GenerateReply>> generation_;
};

}  // namespace rankherd
