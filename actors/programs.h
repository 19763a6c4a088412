// This file names the worker programs that host the built-in actors.
#pragma once

#include <string_view>

namespace rankherd::builtin {

// This program hosts the TrainedModel, Survivor, FrozenModel, Rollout and Doctor actors.
inline constexpr std::string_view kModelWorker = "rankherd-worker";
// This program hosts the Reward actor. It starts quickly because it does not load LibTorch.
inline constexpr std::string_view kRewardWorker = "rankherd-reward";
// This program hosts the Conversation actor.
inline constexpr std::string_view kConversationWorker = "rankherd-conversation";

}  // namespace rankherd::builtin
