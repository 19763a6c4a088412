// One connection of an agent to its controller, and the processes that were launched over it.
#pragma once

#include <stop_token>
#include <string>

#include "absl/status/status.h"
#include "agent/log_store.h"
#include "agent/node.h"

namespace rankherd {

// Waits for the controller, and serves it. Returns why the connection ended, with no process left.
absl::Status RunSession(const Node& node, const std::string& controller, LogStore& logs,
                        const std::stop_token& stop);

}  // namespace rankherd
