// This file parses and resolves network addresses of the form HOST:PORT.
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
  // A host name or a numeric address. An IPv6 address has no brackets here.
  std::string host;
  int port = 0;

  // Parses HOST:PORT or [IPV6]:PORT. An empty host means loopback.
  static absl::StatusOr<Address> Parse(std::string_view text);

  std::string ToString() const;
  // Returns whether the host is a wildcard, which stands for all of a machine's addresses.
  bool IsWildcard() const { return host == "0.0.0.0" || host == "::"; }
};

// Resolved owns the result of getaddrinfo(3). It is null if the name does not resolve.
using Resolved = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;
Resolved Resolve(const Address& address);

// Returns the IP address as text, or "" if `address` is neither IPv4 nor IPv6.
std::string NumericHost(const sockaddr* address);

// Returns whether `host` resolves, and only to loopback addresses.
bool IsLoopback(const std::string& host);

// Checks that a server may listen on `host`. It returns INVALID_ARGUMENT unless the host is a
// loopback address or `may_leave_loopback` is set.
absl::Status CheckExposure(const std::string& host, bool may_leave_loopback);

// Returns the local address that this machine would use to reach `peer`. It sends no packets.
absl::StatusOr<std::string> LocalHostToward(const Address& peer);

}  // namespace rankherd
