// SocketLink carries whole messages between a process and its child, over a socket pair.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "common/file.h"

namespace rankherd {

// A child process finds its end of the socket pair at this file descriptor.
inline constexpr int kLinkFd = 3;
// A child process finds an in-memory file (memfd) at this file descriptor. Its parent can read the
// file even when the child is hung or dead.
inline constexpr int kSharedFd = 4;

// Each message is prefixed with its length, as four little-endian bytes. One thread may send while
// another receives.
class SocketLink {
 public:
  explicit SocketLink(Descriptor socket) : socket_(std::move(socket)) {}

  static absl::StatusOr<std::pair<SocketLink, Descriptor>> Pair();

  // Sends one message. It returns UNAVAILABLE if the other end is closed.
  absl::Status Send(std::string_view message) const;
  // Waits for the next message. It returns UNAVAILABLE once the other end is closed and all of its
  // messages have been read.
  absl::StatusOr<std::string> Receive() const;
  // Works like Receive(), but calls `on_idle` after every 50 ms without data. If `on_idle` returns
  // an error, the wait ends with that error.
  absl::StatusOr<std::string> Receive(const std::function<absl::Status()>& on_idle) const;

  // Shuts the socket down, which wakes any thread that is blocked in Send() or Receive(). Messages
  // that have already arrived can still be received.
  void Shutdown() const;

 private:
  absl::Status ReceiveExactly(void* buffer, size_t size,
                              const std::function<absl::Status()>& on_idle) const;

  Descriptor socket_;
};

}  // namespace rankherd
