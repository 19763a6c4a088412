// Network addresses, as users write them.
#pragma once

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
};

// Whether everything that `host` resolves to is loopback.
bool IsLoopback(const std::string& host);

// This machine's address on the route to `peer`. Sends nothing.
absl::StatusOr<std::string> LocalHostToward(const Address& peer);

}  // namespace rankherd
