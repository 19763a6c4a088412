#include "common/rpc/address.h"

#include <netdb.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <memory>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/file.h"
#include "common/status.h"

namespace rankherd {

Resolved Resolve(const Address& address) {
  addrinfo hints = {};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* list = nullptr;
  if (getaddrinfo(address.host.c_str(), absl::StrCat(address.port).c_str(), &hints, &list) != 0)
    list = nullptr;
  return {list, &freeaddrinfo};
}

std::string NumericHost(const sockaddr* address) {
  if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6))
    return "";
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(address, address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6),
              host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return host.data();
}

absl::StatusOr<Address> Address::Parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  int port = 0;
  if (colon == std::string_view::npos || !absl::SimpleAtoi(text.substr(colon + 1), &port) ||
      port < 0 || port > 65535) {
    return Invalid("'", text, "' is not an address; write HOST:PORT, such as ", kDefaultController);
  }
  const auto host = absl::StripSuffix(absl::StripPrefix(text.substr(0, colon), "["), "]");
  return Address{.host = std::string(host.empty() ? kLoopbackHost : host), .port = port};
}

std::string Address::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

bool IsLoopback(const std::string& host) {
  const Resolved list = Resolve({.host = host});
  for (const addrinfo* entry = list.get(); entry != nullptr; entry = entry->ai_next) {
    const std::string numeric = NumericHost(entry->ai_addr);
    if (!numeric.starts_with("127.") && numeric != "::1") return false;
  }
  return list != nullptr;
}

absl::Status CheckExposure(const std::string& host, bool may_leave_loopback) {
  if (may_leave_loopback || IsLoopback(host)) return absl::OkStatus();
  return Invalid(host,
                 " is not a loopback address, and traffic would not be encrypted; set up TLS "
                 "(see --help), or on a network that you trust, pass --insecure");
}

absl::StatusOr<std::string> LocalHostToward(const Address& peer) {
  if (IsLoopback(peer.host)) return std::string(kLoopbackHost);
  const Resolved list = Resolve(peer);
  for (const addrinfo* entry = list.get(); entry != nullptr; entry = entry->ai_next) {
    // Connecting a UDP socket sends nothing. It only makes the kernel choose a local address.
    const Descriptor probe(socket(entry->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    sockaddr_storage storage = {};
    auto* local = reinterpret_cast<sockaddr*>(&storage);
    socklen_t size = sizeof storage;
    if (connect(probe.get(), entry->ai_addr, entry->ai_addrlen) == 0 &&
        getsockname(probe.get(), local, &size) == 0) {
      return NumericHost(local);
    }
  }
  return absl::UnavailableError(
      absl::StrCat("this machine cannot resolve ", peer.host, ", or has no route to it"));
}

}  // namespace rankherd
