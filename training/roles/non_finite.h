// Ends a job whose gradients have stopped being finite. One such update is only skipped.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "rankherd/wire/policy.pb.h"

namespace rankherd {

class NonFiniteStreak {
 public:
  explicit NonFiniteStreak(int most_steps) : most_steps_(most_steps) {}

  // Once ranks have summed their gradients, all have the same NaNs. Looking before that costs a
  // pass, so they do it only from the first skipped update on.
  bool wants_search() const { return first_step_ > 0 && !origin_; }

  // `replies` are by rank.
  void AddSkippedUpdate(int step, const std::vector<wire::BackwardReply>& replies);

  // NON_FINITE if that step makes too many in a row.
  absl::Status EndStep(int step);

 private:
  struct Origin {
    int rank = 0;
    std::string parameter;
    int step = 0;
    // That had such a gradient of their own.
    int ranks = 0;
  };

  const int most_steps_;
  // 0 while there is no streak.
  int first_step_ = 0;
  int last_step_ = 0;
  std::optional<Origin> origin_;
};

}  // namespace rankherd
