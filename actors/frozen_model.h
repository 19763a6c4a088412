// This file declares the interface of a frozen model's actor, for its callers and its
// implementation.
#pragma once

#include <string_view>

#include "rankherd/method.h"
#include "rankherd/wire/model.pb.h"

namespace rankherd::builtin {

// This actor holds a model that is never updated, which is the reference or a reward model.
struct FrozenModel {
  static constexpr std::string_view kType = "frozen model";
  using Config = wire::FrozenConfig;

  static constexpr Method<FrozenModel, wire::LogProbsRequest, wire::LogProbs> kLogProbs{"logprobs"};
  // This is the same call for a model with a score head, under the name that users should see.
  static constexpr Method<FrozenModel, wire::LogProbsRequest, wire::LogProbs> kScore{"score"};
  // Returns SILENT_CORRUPTION if the weights have changed since they were loaded.
  static constexpr Method<FrozenModel, wire::Nothing, wire::Nothing> kCheck{"check"};
  static constexpr Method<FrozenModel, wire::TraceRequest, wire::Trace> kTrace{"trace"};
};

}  // namespace rankherd::builtin
