// This file defines the policy objectives, such as PPO's. An objective gives each target a loss.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "collectives/torch.h"
#include "rankherd/wire/trained_model.pb.h"
#include "worker/parallel/process_group.h"

namespace rankherd {

// Each tensor is [targets].
struct ObjectiveInputs {
  // Returns the setting called `name`, or `otherwise` if the request has none.
  double Setting(const std::string& name, double otherwise) const;

  at::Tensor logprobs;
  // The log of the probability ratio between the current policy and the old one, which is the
  // policy before the step's first update.
  at::Tensor log_ratio;
  at::Tensor advantages;
  // The loss mask: 1 where the target has a weight, and 0 elsewhere.
  at::Tensor live;
  const wire::MicroBatch& batch;
  const wire::BackwardRequest& request;
  // The ranks that share the micro-batch by context parallelism.
  const ProcessGroup& context;
};

struct TargetLosses {
  at::Tensor loss;
  // Further values for each target. Their means are reported under these names.
  std::map<std::string, at::Tensor> metrics = {};
};

using Objective = TargetLosses(const ObjectiveInputs&);

// Returns OUT_OF_RANGE if there is no such objective. An empty name stands for "ppo".
absl::StatusOr<Objective*> ObjectiveNamed(std::string_view name);

// Clamps a log-ratio to keep its exp() finite, so that a target with a weight of 0 contributes 0
// and not NaN.
inline at::Tensor Bounded(const at::Tensor& log_ratio) { return log_ratio.clamp(-20.0, 20.0); }

}  // namespace rankherd
