// This file declares the interface of the rollout actor, for its callers and its implementation.
#pragma once

#include <string_view>

#include "rankherd/method.h"
#include "rankherd/wire/rollout.pb.h"

namespace rankherd::builtin {

// The rollout actor is a generation engine that the driver clocks. It keeps its requests between
// calls, and advances them only during kStep.
struct Rollout {
  static constexpr std::string_view kType = "rollout";
  using Config = wire::RolloutConfig;

  // Receives new weights on all ranks together. Unfinished requests go on with those weights.
  static constexpr Method<Rollout, wire::WeightVersion, wire::MemoryUse> kLoadWeights{"sync"};
  // All ranks of a tensor-parallel group must get the same request. Under ZeRO 3, all groups must
  // be called together, with the same `max_passes`.
  static constexpr Method<Rollout, wire::StepRequest, wire::StepReply> kStep{"generate"};
  // Frees the KV cache, and lets offloaded weights leave the device, until the next kStep.
  static constexpr Method<Rollout, wire::Nothing, wire::Nothing> kRelease{"release"};
  // Returns SILENT_CORRUPTION if the rollout's own copy of the weights has changed since it
  // arrived.
  static constexpr Method<Rollout, wire::Nothing, wire::Nothing> kCheck{"check"};
  static constexpr Method<Rollout, wire::TraceRequest, wire::Trace> kTrace{"trace"};
};

}  // namespace rankherd::builtin
