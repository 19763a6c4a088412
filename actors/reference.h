// This file declares the interface of the reference actor, for its callers and its implementation.
#pragma once

#include <string_view>

#include "rankherd/method.h"
#include "rankherd/wire/model.pb.h"

namespace rankherd::builtin {

// The reference actor holds a frozen copy of the initial model, which the KL penalty compares with.
struct Reference {
  static constexpr std::string_view kType = "reference";
  using Config = wire::ReferenceConfig;

  static constexpr Method<Reference, wire::LogProbsRequest, wire::LogProbs> kLogProbs{"logprobs"};
  static constexpr Method<Reference, wire::TraceRequest, wire::Trace> kTrace{"trace"};
};

}  // namespace rankherd::builtin
