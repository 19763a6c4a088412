// How a command finds its controller, as the user gave it.
#pragma once

#include <optional>
#include <string>

#include "common/rpc/tls.h"

namespace rankherd {

struct Endpoint {
  // HOST:PORT.
  std::string address;
  // A file with the authorities of its certificate. Empty: no TLS.
  std::string tls_authorities = {};
};

inline absl::StatusOr<std::optional<TlsTrust>> TrustOf(const Endpoint& endpoint) {
  if (endpoint.tls_authorities.empty()) return std::nullopt;
  return LoadTlsTrust(endpoint.tls_authorities);
}

}  // namespace rankherd
