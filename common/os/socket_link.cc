#include "common/os/socket_link.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cerrno>

#include "common/status.h"

namespace rankherd {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint32_t kMaxLinkMessage = 1U << 30;

absl::Status LinkClosed() { return absl::UnavailableError("the other process has gone"); }

}  // namespace

absl::StatusOr<std::pair<SocketLink, Descriptor>> SocketLink::Pair() {
  std::array<int, 2> fds{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, fds.data()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot create a socket pair");
  }
  return std::pair(SocketLink(Descriptor(fds[0])), Descriptor(fds[1]));
}

absl::Status SocketLink::Send(std::string_view message) const {
  if (message.size() > kMaxLinkMessage) return absl::OutOfRangeError("a message exceeds 1 GiB");
  const auto size = std::bit_cast<std::array<char, 4>>(static_cast<uint32_t>(message.size()));
  const std::string framed = absl::StrCat(std::string_view(size.data(), size.size()), message);
  for (std::string_view rest = framed; !rest.empty();) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL));
    if (count < 0) return LinkClosed();
    rest.remove_prefix(count);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> SocketLink::Receive() const { return Receive(nullptr); }

absl::StatusOr<std::string> SocketLink::Receive(
    const std::function<absl::Status()>& on_idle) const {
  uint32_t size = 0;
  RH_TRY(ReceiveExactly(&size, sizeof size, on_idle));
  if (size > kMaxLinkMessage) return absl::DataLossError("a message exceeds 1 GiB");
  std::string message(size, '\0');
  RH_TRY(ReceiveExactly(message.data(), size, on_idle));
  return message;
}

absl::Status SocketLink::ReceiveExactly(void* buffer, size_t size,
                                        const std::function<absl::Status()>& on_idle) const {
  for (size_t done = 0; done < size;) {
    pollfd readable = {.fd = socket_.get(), .events = POLLIN, .revents = 0};
    while (on_idle != nullptr && poll(&readable, 1, 50) <= 0) RH_TRY(on_idle());
    const ssize_t count =
        TEMP_FAILURE_RETRY(recv(socket_.get(), static_cast<char*>(buffer) + done, size - done, 0));
    if (count <= 0) return LinkClosed();
    done += count;
  }
  return absl::OkStatus();
}

void SocketLink::Shutdown() const { shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace rankherd
