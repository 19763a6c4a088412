// The frozen model that the policy is held close to.
#pragma once

#include <memory>
#include <utility>

#include "common/status.h"
#include "rankherd/actor.h"
#include "worker/checkpoint/load.h"
#include "worker/model/device.h"
#include "worker/model/drill.h"
#include "worker/model/executor.h"

namespace rankherd {

class ReferenceActor final : public Actor {
 public:
  static absl::StatusOr<std::unique_ptr<ReferenceActor>> Create(ActorContext& context,
                                                                const wire::ModelSource& model) {
    const auto options = at::TensorOptions(UseDevice(context.device())).dtype(ComputeType(model));
    RH_ASSIGN(const auto folder, LocalModelFolder(model));
    RH_ASSIGN(Weights weights, LoadWeights(folder, options));
    return std::make_unique<ReferenceActor>(context.rank(), std::move(weights));
  }

  ReferenceActor(int rank, Weights weights) : rank_(rank), weights_(std::move(weights)) {}

  absl::StatusOr<wire::LogProbs> LogProbs(const wire::LogProbsRequest& request) {
    RunDrillsOn(weights_.options().device(), request.drills(), rank_);
    return ComputeLogProbs(weights_, request);
  }

 private:
  const int rank_;
  const Weights weights_;
};

}  // namespace rankherd
