// What is left of a policy rank after its job has ended. actors/policy.h has its contract.

#pragma once

#include <memory>

#include "rankherd/actor.h"
#include "rankherd/wire/policy.pb.h"
#include "worker/policy/policy_state.h"

namespace rankherd {

class SurvivorActor final : public Actor {
 public:
  static absl::StatusOr<std::unique_ptr<SurvivorActor>> Create(ActorContext& context,
                                                               const wire::Nothing& config);

  absl::StatusOr<wire::SurvivorState> Describe(const wire::Nothing& request);
  absl::StatusOr<wire::SharesReply> Save(const wire::SharesRequest& request);

 private:
  // Null in a worker that never got as far as holding one.
  std::shared_ptr<PolicyState> state_;
};

}  // namespace rankherd
