// The certificates of TLS, as PEM text.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace rankherd {

// Workers have no names of their own. A driver trusts only the certificate of a worker's agent,
// which it gets from the controller.
inline constexpr std::string_view kWorkerTlsName = "rankherd-worker";

// What a server presents.
struct TlsIdentity {
  std::string certificate;
  std::string private_key;
};

// What a client accepts.
struct TlsTrust {
  std::string authorities;
  // Empty: the host that it connects to.
  std::string name = {};
};

// Whatever is wrong with the files is INVALID_ARGUMENT.
absl::StatusOr<TlsIdentity> LoadTlsIdentity(const std::filesystem::path& certificate,
                                            const std::filesystem::path& private_key);
absl::StatusOr<TlsTrust> LoadTlsTrust(const std::filesystem::path& authorities);

// A new key, with a certificate for kWorkerTlsName that is signed by itself.
absl::StatusOr<TlsIdentity> MakeWorkerIdentity();

}  // namespace rankherd
