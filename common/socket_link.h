// Whole messages between a process and its child, over a socket pair.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/file.h"

namespace rankherd {

// A child finds its end of the pair here.
inline constexpr int kLinkFd = 3;

// Each message follows its length, as four little-endian bytes. One thread may send while another
// receives.
class SocketLink {
 public:
  explicit SocketLink(Descriptor socket) : socket_(std::move(socket)) {}

  static absl::StatusOr<std::pair<SocketLink, Descriptor>> Pair();

  // UNAVAILABLE once the other end is closed.
  absl::Status Send(std::string_view message) const;
  // UNAVAILABLE once the other end is closed and all is read; DEADLINE_EXCEEDED after `timeout`,
  // toward which time that this process spends suspended does not count.
  absl::StatusOr<std::string> Receive(absl::Duration timeout = absl::InfiniteDuration()) const;

  // Wakes both directions. What has already arrived can still be received.
  void Shutdown() const;

 private:
  absl::Status ReceiveExactly(void* buffer, size_t size, absl::Duration& time_left) const;

  Descriptor socket_;
};

}  // namespace rankherd
