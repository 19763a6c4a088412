// One incarnation of an agent: its connections to the controller, for as long as its processes
// last.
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
  // Unset: no TLS.
  std::optional<TlsTrust> trust;
  // After this long without a word from the controller, the session ends.
  absl::Duration timeout;
  // It is given a wire::Farewell for each session.
  const SocketLink& sweeper;
};

// Waits for the controller, and serves it, through any number of restarts. Returns why that ended,
// with no process left: INVALID_ARGUMENT or UNAUTHENTICATED if another session would fare no
// better.
absl::Status RunSession(const ControllerLink& link, const Facilities& facilities, LoadMonitor& load,
                        const std::stop_token& stop);

}  // namespace rankherd
