// Which TCP connections count as stalled, on loopback sockets whose peer drops every packet.
#include "common/os/stalled_connections.h"

#include <linux/filter.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "common/file.h"
#include "tests/support/testing.h"

namespace rankherd {
namespace {

class Connection {
 public:
  Connection() {
    const Descriptor listener(socket(AF_INET, SOCK_STREAM, 0));
    sockaddr_in address = {};
    address.sin_family = AF_INET;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    auto* name = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof address;
    EXPECT_EQ(bind(listener.get(), name, size), 0);
    EXPECT_EQ(listen(listener.get(), 1), 0);
    EXPECT_EQ(getsockname(listener.get(), name, &size), 0);
    EXPECT_EQ(connect(sender_.get(), name, size), 0);
    receiver_ = Descriptor(accept(listener.get(), nullptr, nullptr));
  }

  bool Send() const {
    const std::string bytes(1 << 14, 'x');
    return send(sender_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL) > 0;
  }

  // Sends until the receiver, which never reads, has to be probed for room.
  void FillWindow(absl::Time deadline) const {
    while (state().tcpi_backoff == 0 || state().tcpi_unacked > 0) {
      ASSERT_LT(absl::Now(), deadline);
      if (!Send()) absl::SleepFor(absl::Milliseconds(5));
    }
  }

  void DropPackets() const {
    sock_filter drop = BPF_STMT(BPF_RET | BPF_K, 0);
    const sock_fprog program = {.len = 1, .filter = &drop};
    EXPECT_EQ(setsockopt(receiver_.get(), SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program),
              0);
  }

  tcp_info state() const {
    tcp_info state = {};
    socklen_t size = sizeof state;
    EXPECT_EQ(getsockopt(sender_.get(), IPPROTO_TCP, TCP_INFO, &state, &size), 0);
    return state;
  }
  bool is_open() const { return state().tcpi_state == TCP_ESTABLISHED; }

 private:
  Descriptor sender_{socket(AF_INET, SOCK_STREAM, 0)};
  Descriptor receiver_;
};

TEST(StalledConnections, OnlyThoseWhosePeerHasStoppedAnsweringAreReset) {
  const Connection idle;
  const Connection full;
  const Connection vanished;
  const Connection full_and_vanished;
  const absl::Time deadline = absl::Now() + absl::Minutes(1);
  full.FillWindow(deadline);
  full_and_vanished.FillWindow(deadline);
  vanished.DropPackets();
  full_and_vanished.DropPackets();
  ASSERT_TRUE(vanished.Send());
  ASSERT_EQ(full_and_vanished.state().tcpi_retransmits, 0);
  while ((vanished.is_open() || full_and_vanished.is_open()) && absl::Now() < deadline) {
    ResetStalledConnections();
    absl::SleepFor(absl::Milliseconds(10));
  }
  EXPECT_FALSE(vanished.is_open());
  EXPECT_FALSE(full_and_vanished.is_open());
  EXPECT_TRUE(idle.is_open());
  EXPECT_TRUE(full.is_open());
}

}  // namespace
}  // namespace rankherd
