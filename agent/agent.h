// The agent is the process that offers a node's slots to the controller, and starts and supervises
// the processes that the controller places there.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/rpc/address.h"
#include "common/rpc/tls.h"

namespace rankherd {

struct AgentOptions {
  Address controller;
  std::string name;
  // The authorities that may sign the controller's certificate. If this is unset, neither the
  // connection to the controller nor the workers use TLS.
  std::optional<TlsTrust> trust;
  // The address on which workers listen. If this is empty, they use the local address of the route
  // to the controller.
  std::string host;
  // Whether workers may listen on an address other than loopback even without TLS.
  bool insecure = false;
  std::map<std::string, std::string> labels;
  // The number of slots to offer. The default is one for each GPU, or one if there is no GPU.
  std::optional<int> slots;
  // Whether to offer CPU slots even if the node has GPUs.
  bool cpu_only = false;
  // Whether the node may offer more slots than it has GPUs.
  bool share_gpus = false;
  std::filesystem::path logs;
  // The size limits of one process's log, and of all logs on the node together.
  int64_t log_cap_bytes = 0;
  int64_t log_total_bytes = 0;
  // If the controller is silent for this long, the agent asks its jobs to save and stop, and then
  // registers again as a new incarnation.
  absl::Duration controller_timeout;
  // Whether `rankherd run` started this agent. That command sends SIGINT when the agent should exit
  // without waiting for its job to save.
  bool local = false;
};

// Runs the agent until a stop signal arrives or the controller rejects the agent. The caller must
// have called BlockStopSignals().
absl::Status RunAgent(const AgentOptions& options);

}  // namespace rankherd
