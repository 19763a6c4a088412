// Network addresses, as users write them.
#pragma once

#include <netdb.h>

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace rankherd {

inline constexpr std::string_view kLoopbackHost = "127.0.0.1";
inline constexpr std::string_view kDefaultController = "127.0.0.1:7470";

struct Address {
  // A name or a numeric address, without brackets.
  std::string host;
  int port = 0;

  // Accepts HOST:PORT and [IPV6]:PORT. With no host, it is loopback.
  static absl::StatusOr<Address> Parse(std::string_view text);

  std::string ToString() const;
  // It stands for all of a machine's addresses.
  bool IsWildcard() const { return host == "0.0.0.0" || host == "::"; }
};

// Null if the name does not resolve.
using Resolved = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;
Resolved Resolve(const Address& address);

// Empty unless it is an internet address.
std::string NumericHost(const sockaddr* address);

// Whether everything that `host` resolves to is loopback.
bool IsLoopback(const std::string& host);

// Fails unless what listens at `host` is on loopback, or `may_leave_loopback`.
absl::Status CheckExposure(const std::string& host, bool may_leave_loopback);

// This machine's address on the route to `peer`. Sends nothing.
absl::StatusOr<std::string> LocalHostToward(const Address& peer);

}  // namespace rankherd
