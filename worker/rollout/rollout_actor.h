// One rank that generates with the policy's weights. client/builtin_actors.h has its contract.
#pragma once

#include <cstdint>
#include <memory>

#include "collectives/communicator.h"
#include "rankherd/actor.h"
#include "rankherd/wire/actors.pb.h"
#include "worker/model/weights.h"

namespace rankherd {

class RolloutActor final : public Actor {
 public:
  static absl::StatusOr<std::unique_ptr<RolloutActor>> Create(ActorContext& context,
                                                              const wire::RolloutConfig& config);

  absl::StatusOr<wire::Nothing> LoadWeights(const wire::WeightVersion& wanted);
  absl::StatusOr<wire::GenerateReply> Generate(const wire::GenerateRequest& request);

 private:
  absl::Status RequireVersion(int64_t version) const;

  int rank_ = 0;
  int64_t cache_bytes_ = 0;
  // The policy's own if it is colocated, and otherwise `received_`.
  std::shared_ptr<const Weights> weights_;
  std::shared_ptr<Weights> received_;
  std::unique_ptr<Communicator> sync_;
};

}  // namespace rankherd
