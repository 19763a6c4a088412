// A Collection generates and scores one batch of responses.
//
// If the job has Python rewards, each prompt's responses are sent for scoring as soon as the last
// of them has finished. Scoring then overlaps with the generation of the other responses.
#pragma once

#include <deque>
#include <string_view>
#include <vector>

#include "recipes/grpo/step.h"

namespace rankherd {

// The interval at which the driver calls Collection::Advance() while it waits for another call.
inline constexpr absl::Duration kAdvancePeriod = absl::Milliseconds(20);

struct BatchRequest {
  std::vector<Prompt> prompts;
  // The sampling settings. Their `step` field must be set.
  Sampling sampling;
  FailureBudget budget = {};
  std::string_view scoring_phase = "score";
};

struct Batch {
  std::vector<Prompt> prompts;
  // The samples of each prompt are consecutive.
  std::vector<Sample> samples;
};

class Collection {
 public:
  // Starts generating the responses.
  Collection(Training& training, BatchRequest request);

  // Sends the finished responses for scoring, without blocking. If an actor fails, a later call
  // reports the error.
  absl::Status Advance();

  // Blocks until all responses are generated. After that, the rollout is free for other work.
  absl::Status AwaitResponses();

  // Blocks until all responses are scored, and returns the batch. Call this only once, after
  // AwaitResponses().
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
  BatchRequest request_;
  std::vector<Sample> samples_;
  // For each prompt, the number of its responses that are still being generated.
  std::vector<int> running_;
  // The indices of the prompts whose responses have all finished, but have not been sent for
  // scoring.
  std::vector<int> ended_;
  std::deque<PendingScores> pending_;
  bool has_responses_ = false;
  const Generation generation_;
};

}  // namespace rankherd
