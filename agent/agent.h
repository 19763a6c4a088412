// The agent process: offers a node's slots to the controller, and supervises what it launches.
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
  // Unset: no TLS, for the controller or for workers.
  std::optional<TlsTrust> trust;
  // Where workers listen. Empty: on the route to the controller.
  std::string host;
  // Workers may listen beyond loopback even without TLS.
  bool insecure = false;
  std::map<std::string, std::string> labels;
  // Unset: one for each GPU, or one on a node without any.
  std::optional<int> slots;
  // Offer CPU slots even if there are GPUs.
  bool cpu_only = false;
  // Allow more slots than GPUs.
  bool share_gpus = false;
  std::filesystem::path logs;
  // For each process, and for all.
  int64_t log_cap_bytes = 0;
  int64_t log_total_bytes = 0;
  // After this long without a word from the controller, it has its jobs save, and joins anew.
  absl::Duration controller_timeout;
  // It belongs to `rankherd run`, which sends SIGINT when it is not to wait for any save.
  bool local = false;
};

// Runs until a stop signal comes or the controller refuses it. The caller has called
// HoldStopSignals().
absl::Status RunAgent(const AgentOptions& options);

}  // namespace rankherd
