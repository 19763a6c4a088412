#include "training/roles/non_finite.h"

#include <algorithm>
#include <cmath>

#include "common/status.h"

namespace rankherd {

absl::Status CheckFinite(const std::vector<wire::LogProbs>& replies, const RoleSpec& role,
                         std::string_view method) {
  for (int rank = 0; rank < std::ssize(replies); ++rank) {
    if (std::ranges::all_of(replies[rank].values(), [](float x) { return std::isfinite(x); }))
      continue;
    v1::Error error = MakeError(
        v1::Error::NON_FINITE, "its output is not finite",
        absl::StrCat("Check the weights that ", role.name, " starts from, or try precision: fp32.",
                     role.is_trained() ? " If it has been trained, lower critic.lr." : ""));
    BlameActor(error, role.name, rank, method);
    return ToStatus(error);
  }
  return absl::OkStatus();
}

void NonFiniteStreak::AddSkippedUpdate(int step, const std::vector<wire::BackwardReply>& replies) {
  if (first_step_ == 0) first_step_ = step;
  last_step_ = step;
  // The backward pass runs from the last block to the first, and NaNs spread the same way. The
  // origin is therefore the highest block with a non-finite gradient.
  const auto found_in = [](const wire::BackwardReply& reply) {
    return reply.non_finite_parameter().empty() ? -1 : reply.non_finite_block();
  };
  const auto first = std::ranges::max_element(replies, {}, found_in);
  if (origin_ || found_in(*first) < 0) return;
  origin_ = {.rank = static_cast<int>(first - replies.begin()),
             .parameter = first->non_finite_parameter(),
             .step = step,
             .ranks = static_cast<int>(std::ranges::count_if(
                 replies, [&](const auto& reply) { return found_in(reply) >= 0; }))};
}

absl::Status NonFiniteStreak::EndStep(int step) {
  if (last_step_ != step) {
    first_step_ = 0;
    origin_.reset();
  }
  if (first_step_ == 0 || step - first_step_ + 1 < most_steps_) return absl::OkStatus();

  const std::string steps = absl::StrCat("steps ", first_step_, " to ", step);
  v1::Error error = MakeError(
      v1::Error::NON_FINITE,
      origin_
          ? absl::StrCat(role_, "/", origin_->rank, " had a gradient that is not finite, first in ",
                         origin_->parameter, "; updates were skipped in ", steps)
          : absl::StrCat("each ", role_,
                         " rank's gradient was finite and their sum or its norm was not, in ",
                         steps),
      absl::StrCat("If all ranks have it, lower ", role_ == "policy" ? "optimizer" : role_,
                   ".lr, try precision: fp32, and check the rewards' scale. If it is always one "
                   "rank, suspect its device."));
  AddEvidence(error, "first_step", first_step_);
  if (origin_) {
    AddEvidence(error, "parameter", origin_->parameter);
    AddEvidence(error, "found_in_step", origin_->step);
    AddEvidence(error, "ranks_with_it", origin_->ranks);
    v1::ActorRef& culprit = *error.add_culprits();
    culprit.set_role(role_);
    culprit.set_rank(origin_->rank);
  }
  return ToStatus(error);
}

}  // namespace rankherd
