// NonFiniteStreak ends a job whose gradients are NaN or infinite for too many steps in a row. A
// single update with such a gradient is only skipped. A value or a score that is not finite ends
// the job at once.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "job/roles.h"
#include "rankherd/wire/trained_model.pb.h"

namespace rankherd {

// Returns a NON_FINITE error that names the first rank whose values or scores are not finite.
absl::Status CheckFinite(const std::vector<wire::LogProbs>& replies, const RoleSpec& role,
                         std::string_view method);

class NonFiniteStreak {
 public:
  NonFiniteStreak(std::string role, int most_steps)
      : role_(std::move(role)), most_steps_(most_steps) {}

  // Returns whether each rank should search its own gradient for non-finite values. The search must
  // come before the gradient all-reduce, after which all ranks have the same NaNs. It costs an
  // extra pass over the gradient, so it starts only after an update has been skipped.
  bool wants_search() const { return first_step_ > 0 && !origin_; }

  // Records that an update of `step` was skipped. `replies` has one entry for each rank.
  void AddSkippedUpdate(int step, const std::vector<wire::BackwardReply>& replies);

  // Returns a NON_FINITE error if `step` makes too many consecutive steps with a skipped update.
  absl::Status EndStep(int step);

 private:
  struct Origin {
    int rank = 0;
    std::string parameter;
    int step = 0;
    // The number of ranks whose own gradient was not finite before the all-reduce.
    int ranks = 0;
  };

  const std::string role_;
  const int most_steps_;
  // The first step of the current streak, or 0 if there is no streak.
  int first_step_ = 0;
  int last_step_ = 0;
  std::optional<Origin> origin_;
};

}  // namespace rankherd
