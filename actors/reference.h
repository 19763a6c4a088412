// The contract of the reference actor, which its callers and its implementation share.
#pragma once

#include <string_view>

#include "rankherd/method.h"
#include "rankherd/wire/model.pb.h"

namespace rankherd::builtin {

// The model as it was before training.
struct Reference {
  static constexpr std::string_view kType = "reference";
  using Config = wire::ReferenceConfig;

  static constexpr Method<Reference, wire::LogProbsRequest, wire::LogProbs> kLogProbs{"logprobs"};
  static constexpr Method<Reference, wire::TraceRequest, wire::Trace> kTrace{"trace"};
};

}  // namespace rankherd::builtin
