// One agent's stream. It has no thread of its own, as there may be thousands.
#pragma once

#include "common/rpc/rpc.h"
#include "controller/shell.h"

namespace rankherd {

using AgentReactor = grpc::ServerBidiReactor<wire::AgentMessage, wire::AgentCommand>;

// Ends the stream with `admission`, unread, unless that is OK. The reactor deletes itself.
AgentReactor* ServeAgent(grpc::CallbackServerContext& context, ControllerShell& shell,
                         const absl::Status& admission);

}  // namespace rankherd
