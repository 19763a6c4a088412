// One data-parallel rank of the model under training. client/builtin_actors.h has its contract.
#pragma once

#include <filesystem>
#include <memory>

#include "collectives/communicator.h"
#include "rankherd/actor.h"
#include "worker/model/weights.h"
#include "worker/policy/adamw.h"

namespace rankherd {

class PolicyActor final : public Actor, public WeightSource {
 public:
  static absl::StatusOr<std::unique_ptr<PolicyActor>> Create(ActorContext& context,
                                                             const wire::PolicyConfig& config);

  absl::StatusOr<wire::LogProbs> LogProbs(const wire::LogProbsRequest& request);
  absl::StatusOr<wire::BackwardReply> Backward(const wire::BackwardRequest& request);
  absl::StatusOr<wire::UpdateReply> Update(const wire::WeightVersion& target);
  absl::StatusOr<wire::Nothing> SendWeights(const wire::WeightVersion& wanted);
  absl::StatusOr<wire::Nothing> Export(const wire::ExportRequest& request);

  std::shared_ptr<const Weights> SharedWeights() const override { return compute_; }

 private:
  PolicyActor(const wire::PolicyConfig& config, std::filesystem::path folder, Weights master);

  const bool recompute_;
  const std::filesystem::path folder_;
  Weights master_;
  // What forward and backward use. In fp32 its buffers are those of master_.
  const std::shared_ptr<Weights> compute_;
  Weights gradients_;
  // Whether gradients_ is complete, and belongs to the current weights.
  bool has_gradient_ = false;
  AdamW optimizer_;
  wire::UpdateReply last_update_;

  std::unique_ptr<Communicator> data_parallel_;
  // Only in rank 0, and only if the rollout has workers of its own.
  std::unique_ptr<Communicator> sync_;
};

}  // namespace rankherd
