// This file declares the interface of the rollout actor, for its callers and its implementation.
#pragma once

#include <string_view>

#include "rankherd/method.h"
#include "rankherd/wire/rollout.pb.h"

namespace rankherd::builtin {

struct Rollout {
  static constexpr std::string_view kType = "rollout";
  using Config = wire::RolloutConfig;

  static constexpr Method<Rollout, wire::WeightVersion, wire::MemoryUse> kLoadWeights{"sync"};
  // Samples completions. It fails unless the loaded weights have the version that the request
  // names.
  static constexpr Method<Rollout, wire::GenerateRequest, wire::GenerateReply> kGenerate{
      "generate"};
  static constexpr Method<Rollout, wire::TraceRequest, wire::Trace> kTrace{"trace"};
};

}  // namespace rankherd::builtin
