// This file loads and creates TLS certificates and keys, as PEM text.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace rankherd {

// Every worker's certificate has this name, because workers have no host names of their own. A
// driver trusts only the certificate of the worker's agent, which it gets from the controller.
inline constexpr std::string_view kWorkerTlsName = "rankherd-worker";

// A TlsIdentity is the certificate that a server presents, with its private key.
struct TlsIdentity {
  std::string certificate;
  std::string private_key;
};

// A TlsTrust says which servers a client accepts.
struct TlsTrust {
  std::string authorities;
  // The name that the server's certificate must have. If this is empty, the server's host is used.
  std::string name = {};
};

// Returns the trust in the agent and the workers of the node that has this self-signed certificate.
// A node without one does not use TLS.
inline std::optional<TlsTrust> TrustOfNode(const std::string& certificate) {
  if (certificate.empty()) return std::nullopt;
  return TlsTrust{certificate, std::string(kWorkerTlsName)};
}

// These two functions read PEM files, and return INVALID_ARGUMENT for any problem with them.
absl::StatusOr<TlsIdentity> LoadTlsIdentity(const std::filesystem::path& certificate,
                                            const std::filesystem::path& private_key);
absl::StatusOr<TlsTrust> LoadTlsTrust(const std::filesystem::path& authorities);

// Returns a new key, with a self-signed certificate for kWorkerTlsName.
absl::StatusOr<TlsIdentity> MakeWorkerIdentity();

}  // namespace rankherd
