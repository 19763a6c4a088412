// Whole messages between a process and its child, over a socket pair.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "common/file.h"

namespace rankherd {

// A child finds its end of the pair here.
inline constexpr int kLinkFd = 3;
// And here a file in memory, which its parent can still read when the child cannot speak.
inline constexpr int kSharedFd = 4;

// Each message follows its length, as four little-endian bytes. One thread may send while another
// receives.
class SocketLink {
 public:
  explicit SocketLink(Descriptor socket) : socket_(std::move(socket)) {}

  static absl::StatusOr<std::pair<SocketLink, Descriptor>> Pair();

  // UNAVAILABLE once the other end is closed.
  absl::Status Send(std::string_view message) const;
  // UNAVAILABLE once the other end is closed and all is read.
  absl::StatusOr<std::string> Receive() const;
  // The same, but until the message is whole it calls `go_on` often, and returns any error of that.
  absl::StatusOr<std::string> Receive(const std::function<absl::Status()>& go_on) const;

  // Wakes both directions. What has already arrived can still be received.
  void Shutdown() const;

 private:
  absl::Status ReceiveExactly(void* buffer, size_t size,
                              const std::function<absl::Status()>& go_on) const;

  Descriptor socket_;
};

}  // namespace rankherd
