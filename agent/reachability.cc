#include "agent/reachability.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <future>
#include <memory>
#include <system_error>

#include "absl/strings/ascii.h"
#include "common/file.h"
#include "common/rpc/address.h"
#include "common/status.h"
#include "common/text.h"

namespace rankherd {
namespace {

// This timeout is long enough for TCP to retransmit a lost SYN once.
constexpr absl::Duration kProbeTimeout = absl::Milliseconds(1500);

// Returns why a TCP connection to `target` failed, or an empty string if it succeeded.
std::string WhyNoConnection(const std::string& target, absl::Duration timeout) {
  const absl::StatusOr<Address> address = Address::Parse(target);
  const Resolved peer = address.ok() ? Resolve(*address) : Resolved(nullptr, freeaddrinfo);
  if (peer == nullptr) return "the name does not resolve";
  const Descriptor probe(socket(peer->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  int error = connect(probe.get(), peer->ai_addr, peer->ai_addrlen) == 0 ? 0 : errno;
  if (error == EINPROGRESS) {
    pollfd writable = {.fd = probe.get(), .events = POLLOUT, .revents = 0};
    if (poll(&writable, 1, static_cast<int>(absl::ToInt64Milliseconds(timeout))) <= 0) {
      return "no answer in " + Rounded(timeout);
    }
    socklen_t size = sizeof error;
    getsockopt(probe.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  }
  return error == 0 ? "" : std::generic_category().message(error);
}

std::string DescribeInterface(const std::string& host) {
  const Resolved own = Resolve({.host = host});
  ifaddrs* first = nullptr;
  if (own == nullptr || getifaddrs(&first) != 0) return host + ": unknown";
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> interfaces(first, freeifaddrs);
  for (const ifaddrs* interface = first; interface != nullptr; interface = interface->ifa_next) {
    if (NumericHost(interface->ifa_addr) != NumericHost(own->ai_addr)) continue;
    return absl::StrCat(interface->ifa_name, " (", host, "): ",
                        (interface->ifa_flags & IFF_UP) == 0        ? "down"
                        : (interface->ifa_flags & IFF_RUNNING) == 0 ? "no carrier"
                                                                    : "up");
  }
  return host + ": no interface has this address";
}

}  // namespace

std::vector<wire::Findings::Unreachable> FindUnreachable(
    const google::protobuf::RepeatedPtrField<wire::Examine::Peer>& peers) {
  std::vector<std::future<std::string>> attempts;
  attempts.reserve(peers.size());
  for (const wire::Examine::Peer& peer : peers) {
    attempts.push_back(
        std::async(std::launch::async, WhyNoConnection, peer.address(), kProbeTimeout));
  }
  std::vector<wire::Findings::Unreachable> unreachable;
  for (int i = 0; i < peers.size(); ++i) {
    const std::string cause = attempts[i].get();
    if (cause.empty()) continue;
    *unreachable.emplace_back().mutable_peer() = peers[i];
    unreachable.back().set_cause(cause);
  }
  return unreachable;
}

absl::StatusOr<Listener> Listen(const std::string& host) {
  const Resolved own = Resolve({.host = host});
  if (own == nullptr)
    return absl::NotFoundError(absl::StrCat("the name ", host, " does not resolve"));
  Descriptor listening(socket(own->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in6 bound = {};  // IPv4 and IPv6 addresses have the port at the same offset.
  socklen_t size = sizeof bound;
  if (bind(listening.get(), own->ai_addr, own->ai_addrlen) != 0 ||
      listen(listening.get(), SOMAXCONN) != 0 ||
      getsockname(listening.get(), reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
    return absl::ErrnoToStatus(errno, "cannot listen on " + host);
  }
  return Listener{std::move(listening), {host, ntohs(bound.sin6_port)}};
}

std::vector<std::string> DescribeAdapters(const std::string& host) {
  std::vector<std::string> adapters = {DescribeInterface(host)};
  for (const fs::path& device : FolderEntries("/sys/class/infiniband")) {
    for (const fs::path& port : FolderEntries(device / "ports")) {
      const auto read = [&](const char* name) {
        return std::string(absl::StripAsciiWhitespace(ReadFile(port / name, 4096).value_or("?")));
      };
      adapters.push_back(absl::StrCat(device.filename().string(), " port ",
                                      port.filename().string(), " (", read("link_layer"),
                                      "): ", read("state"), ", ", read("phys_state")));
    }
  }
  return adapters;
}

}  // namespace rankherd
