// This file serves one agent's bidirectional gRPC stream. It uses gRPC's callback API instead of a
// thread for each stream, because there may be thousands of agents.
#pragma once

#include "common/rpc/rpc.h"
#include "controller/shell.h"

namespace rankherd {

using AgentReactor = grpc::ServerBidiReactor<wire::AgentMessage, wire::AgentCommand>;

// Returns the reactor for a new stream. If `admission` is an error, the stream ends with that
// status before anything is read. The reactor deletes itself.
AgentReactor* ServeAgent(grpc::CallbackServerContext& context, ControllerShell& shell,
                         const absl::Status& admission);

}  // namespace rankherd
