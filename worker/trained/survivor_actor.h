// SurvivorActor takes over a trained rank's state after its job has ended, so that the state can
// still be saved. actors/trained_model.h has its contract.

#pragma once

#include <memory>

#include "rankherd/actor.h"
#include "rankherd/wire/trained_model.pb.h"
#include "worker/trained/trained_state.h"

namespace rankherd {

class SurvivorActor final : public Actor {
 public:
  static absl::StatusOr<std::unique_ptr<SurvivorActor>> Create(ActorContext& context,
                                                               const wire::Nothing& config);

  absl::StatusOr<wire::SurvivorState> Describe(const wire::Nothing& request);
  absl::StatusOr<wire::SharesReply> Save(const wire::SharesRequest& request);

 private:
  // The state is null if the worker does not have the role, or never got as far as loading it.
  std::shared_ptr<TrainedState> state_;
};

}  // namespace rankherd
