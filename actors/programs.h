// The programs that host the built-in actors.
#pragma once

#include <string_view>

namespace rankherd::builtin {

// Hosts Policy, Survivor, Reference, Rollout and Doctor.
inline constexpr std::string_view kModelWorker = "rankherd-worker";
// Hosts Reward, and starts quickly since it does not load LibTorch.
inline constexpr std::string_view kRewardWorker = "rankherd-reward";

}  // namespace rankherd::builtin
