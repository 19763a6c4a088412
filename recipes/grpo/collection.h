// One batch of responses on its way, from the request for them to their scores.
//
// Python rewards get each prompt's responses as soon as the last of them has ended, so they work
// while the others are generated.
#pragma once

#include <deque>
#include <string_view>
#include <vector>

#include "recipes/grpo/step.h"

namespace rankherd {

// How long the driver waits for a call before it looks after a collection again.
inline constexpr absl::Duration kAdvancePeriod = absl::Milliseconds(20);

struct Order {
  std::vector<Prompt> prompts;
  // With its step.
  Sampling sampling;
  FailureBudget budget = {};
  std::string_view scoring_phase = "score";
};

struct Batch {
  std::vector<Prompt> prompts;
  // A prompt's samples are consecutive.
  std::vector<Sample> samples;
};

class Collection {
 public:
  // Starts to generate.
  Collection(Training& training, Order order);

  // Hands what has ended to the rewards, without waiting. What the actors fail at shows later.
  absl::Status Advance();

  // Once it has returned, the rollout is free.
  absl::Status AwaitResponses();

  // Once, after AwaitResponses().
  absl::StatusOr<Batch> AwaitScores();

 private:
  struct PendingScores {
    std::vector<int> groups;
    Future<std::vector<Score>> scores;
  };

  void Take(Completion completion);
  void ScoreEndedGroups();
  absl::Status StoreScores(bool wait);
  std::span<Sample> SamplesOfPrompt(int index);

  Training& training_;
  Order order_;
  std::vector<Sample> samples_;
  // By group: the count of responses that have not ended.
  std::vector<int> running_;
  // Groups that have yet to be sent to the rewards.
  std::vector<int> ended_;
  std::deque<PendingScores> pending_;
  bool has_responses_ = false;
  const Generation generation_;
};

}  // namespace rankherd
