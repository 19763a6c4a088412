// This file declares the interface of the reward actor, for its callers and its implementation.
#pragma once

#include <string_view>

#include "rankherd/method.h"
#include "rankherd/wire/reward.pb.h"

namespace rankherd::builtin {

struct Reward {
  static constexpr std::string_view kType = "reward";
  using Config = wire::RewardConfig;

  // The reply is deferred, so one actor works on many requests at once.
  static constexpr Method<Reward, wire::ScoreRequest, wire::ScoreReply> kScore{"score"};
  static constexpr Method<Reward, wire::RewardNeedsRequest, wire::RewardNeeds> kNeeds{"needs"};
  static constexpr Method<Reward, wire::TraceRequest, wire::Trace> kTrace{"trace"};
};

}  // namespace rankherd::builtin
