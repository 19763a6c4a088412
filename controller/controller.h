// The controller process.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "common/rpc/address.h"
#include "common/rpc/tls.h"

namespace rankherd {

// In the state folder: the address that the controller has bound, written once it serves.
inline constexpr std::string_view kAddressFile = "address";

struct ControllerOptions {
  Address listen;
  std::optional<Address> dashboard;
  std::filesystem::path state;
  // Unset: no TLS.
  std::optional<TlsIdentity> rpc_identity;
  std::optional<TlsIdentity> dashboard_identity;
  // Neither reads nor writes a database.
  bool forgetful = false;
  // Start even if running jobs have another token, and so are lost.
  bool new_token = false;
};

// Serves until a stop signal comes. The caller has called HoldStopSignals().
absl::Status RunController(const ControllerOptions& options);

}  // namespace rankherd
