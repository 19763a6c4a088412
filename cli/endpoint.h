// An Endpoint holds the user's settings for connecting to a controller.
#pragma once

#include <optional>
#include <string>

#include "common/rpc/tls.h"

namespace rankherd {

struct Endpoint {
  // The controller's address, as HOST:PORT.
  std::string address;
  // The file of CA certificates that verify the controller. If this is empty, TLS is not used.
  std::string tls_authorities = {};
};

inline absl::StatusOr<std::optional<TlsTrust>> TrustOf(const Endpoint& endpoint) {
  if (endpoint.tls_authorities.empty()) return std::nullopt;
  return LoadTlsTrust(endpoint.tls_authorities);
}

}  // namespace rankherd
