// GroupPipeline takes each prompt's group of responses through generation and scoring. Every group
// moves on as soon as it can, so no group waits for another.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "rankherd/ready_queue.h"
#include "recipes/rl/step.h"

namespace rankherd {

struct Group {
  Prompt prompt;
  // The samples are empty until all of them have been generated.
  std::vector<Sample> samples = {};
};

class GroupPipeline {
 public:
  enum class Stage : uint8_t { kGenerating, kGenerated, kScored };

  explicit GroupPipeline(Training& training);

  // Starts a group for each prompt, and returns the groups' ids, which rise from call to call. The
  // `step` of `sampling` must be set.
  std::vector<int64_t> Launch(std::vector<Prompt> prompts, const Sampling& sampling,
                              const FailureBudget& budget);

  bool HasReached(int64_t id, Stage stage) const { return entries_.at(id).stage >= stage; }
  // Removes a group that has been scored, and returns it.
  Group Take(int64_t id) { return std::move(entries_.extract(id).mapped().group); }

  // Moves the groups on as far as they can go without waiting.
  void Poll() { Handle(ready_.Poll()); }
  // Waits until some group has come closer to `stage`, and returns the error of any group that has
  // failed on its way there. Before kScored, it returns false once the scoring of a group has
  // failed.
  absl::StatusOr<bool> Advance(Stage stage);

  // Waits for `call` and returns its result, while the groups move on. If a group fails meanwhile,
  // the next Advance() reports that, so that the caller's own work is not cut short.
  template <class T>
  absl::StatusOr<T> Await(const Future<T>& call) {
    ready_.Watch(call, kOtherCall);
    while (!Handle(ready_.Take())) continue;
    return call.Get();
  }

  // Returns the error of the first group that has failed, or OK.
  absl::Status status() const {
    return generation_error_.ok() ? scoring_error_ : generation_error_;
  }

 private:
  static constexpr int64_t kOtherCall = -1;

  struct Entry {
    Group group;
    Scoring scoring;
    std::optional<Future<std::vector<Completion>>> completions;
    Stage stage = Stage::kGenerating;
  };
  struct ScoreCall {
    std::vector<int64_t> groups;
    Future<std::vector<Score>> scores;
  };

  // Handles the futures with these tags, and returns whether kOtherCall was among them.
  bool Handle(const std::vector<int64_t>& tags);
  void StoreCompletions(int64_t id);
  void SendForScoring(std::vector<int64_t> groups);
  void StoreScores(const ScoreCall& call);

  Training& training_;
  // Whether each group is scored on its own as soon as it is generated. Otherwise a batch is scored
  // with one call, which suits built-in rewards, as they take no time, and a colocated reward
  // model, as it must wait for the rollout.
  const bool scores_at_once_;
  // A future's tag is the id of a group that is being generated, or the key of a ScoreCall.
  ReadyQueue ready_;
  int64_t next_tag_ = 0;
  std::map<int64_t, Entry> entries_;
  std::vector<int64_t> unsent_;
  std::map<int64_t, ScoreCall> score_calls_;
  absl::Status generation_error_;
  absl::Status scoring_error_;
};

}  // namespace rankherd
