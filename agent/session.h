// A session is one incarnation of an agent. It spans any number of connections to the controller,
// and all of the agent's processes are killed when it ends.
#pragma once

#include <optional>
#include <stop_token>
#include <string>

#include "absl/status/status.h"
#include "agent/load_monitor.h"
#include "agent/supervisor.h"
#include "common/os/socket_link.h"
#include "common/rpc/tls.h"

namespace rankherd {

struct ControllerLink {
  std::string address;
  // The authorities that may sign the controller's certificate. If this is unset, TLS is off.
  std::optional<TlsTrust> trust;
  // The session ends if the controller is silent for this long.
  absl::Duration timeout;
  // The link to the sweeper process. Each session sends it the wire::Farewell that the sweeper
  // passes to the controller if the agent dies.
  const SocketLink& sweeper;
};

// Connects to the controller and executes its commands, and reconnects whenever the connection
// breaks or the controller restarts. Returns the reason why the session ended, after all of its
// processes have exited. INVALID_ARGUMENT and UNAUTHENTICATED mean that a new session would fail in
// the same way.
absl::Status RunSession(const ControllerLink& link, const NodeResources& resources,
                        LoadMonitor& load, const std::stop_token& stop);

}  // namespace rankherd
