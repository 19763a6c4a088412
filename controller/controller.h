// This file runs the controller process, which schedules jobs and diagnoses their failures.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "common/rpc/address.h"
#include "common/rpc/tls.h"
#include "results/run_summary.h"

namespace rankherd {

// The file in the state folder to which the controller writes its address once it is serving.
inline constexpr std::string_view kAddressFile = "address";

struct ControllerOptions {
  Address listen;
  std::optional<Address> dashboard;
  std::filesystem::path state;
  // The TLS identities of the gRPC server and the dashboard. A server without one does not use TLS.
  std::optional<TlsIdentity> rpc_identity;
  std::optional<TlsIdentity> dashboard_identity;
  // Whether to keep the state only in memory, and neither read nor write a database.
  bool forgetful = false;
  // Whether to start even if running jobs were started with another token. Those jobs then fail.
  bool new_token = false;
  // This must be set if there is a `dashboard`.
  SettingsReader read_settings = nullptr;
};

// Runs the controller until a stop signal arrives. The caller must have called BlockStopSignals().
absl::Status RunController(const ControllerOptions& options);

}  // namespace rankherd
