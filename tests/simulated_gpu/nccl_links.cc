#include "tests/simulated_gpu/nccl_links.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>
#include <utility>

#include "tests/simulated_gpu/process.h"

namespace rankherd::simulated_gpu {
namespace {

// An abort is noticed within this time.
constexpr int kPollMilliseconds = 20;

// The name is abstract, so it leaves no file behind.
sockaddr_un ListenerOf(const std::string& id, int rank) {
  sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = {}};
  (id + "-" + std::to_string(rank)).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return address;
}

int NewSocket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

// Moves as much of the pieces as the socket allows. Returns false if the peer has gone.
template <class Pieces, class Move>
bool Drain(Pieces& pieces, Move move) {
  while (!pieces.empty()) {
    auto& piece = pieces.front();
    if (piece.empty()) {
      pieces.pop_front();
      continue;
    }
    const ssize_t moved = move(piece.data(), piece.size());
    if (moved <= 0) return moved < 0 && (errno == EAGAIN || errno == EINTR);
    piece = piece.subspan(moved);
  }
  return true;
}

}  // namespace

Links::~Links() { Close(); }

void Links::Close() {
  for (int& socket : sockets_) {
    if (socket >= 0) close(std::exchange(socket, -1));
  }
}

// Each rank calls those below it, and says who it is.
bool Links::Connect(const std::string& id) {
  const int size = static_cast<int>(sockets_.size());
  const int listener = NewSocket();
  const sockaddr_un own = ListenerOf(id, rank_);
  if (bind(listener, reinterpret_cast<const sockaddr*>(&own), sizeof own) != 0)
    Violation("two ranks of a communicator have the same number");
  listen(listener, size);
  bool whole = true;
  for (int peer = 0; peer < rank_; ++peer) {
    const sockaddr_un theirs = ListenerOf(id, peer);
    const int socket = sockets_[peer] = NewSocket();
    while (connect(socket, reinterpret_cast<const sockaddr*>(&theirs), sizeof theirs) != 0 &&
           !aborted_)
      Nap();
    whole &= send(socket, &rank_, sizeof rank_, MSG_NOSIGNAL) > 0;
  }
  for (int missing = size - 1 - rank_; missing > 0 && whole && !aborted_;) {
    pollfd caller = {.fd = listener, .events = POLLIN, .revents = 0};
    if (poll(&caller, 1, kPollMilliseconds) <= 0) continue;
    const int socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    int peer = rank_;
    whole = recv(socket, &peer, sizeof peer, MSG_WAITALL) > 0;
    sockets_.at(peer) = socket;
    --missing;
  }
  close(listener);
  return whole && !aborted_;
}

bool Links::Advance(int peer, Traffic& traffic) const {
  const int socket = sockets_[peer];
  return Drain(traffic.out,
               [&](const std::byte* data, size_t bytes) {
                 return send(socket, data, bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
               }) &&
         Drain(traffic.in, [&](std::byte* data, size_t bytes) {
           return recv(socket, data, bytes, MSG_DONTWAIT);
         });
}

bool Links::Exchange(std::vector<Traffic>& by_peer, bool hold_back) {
  const auto overdue = std::exchange(unsent_, decltype(unsent_)(sockets_.size()));
  for (size_t peer = 0; peer < by_peer.size(); ++peer) {
    auto& out = by_peer[peer].out;
    for (; hold_back && !out.empty(); out.pop_front())
      unsent_[peer].insert(unsent_[peer].end(), out.front().begin(), out.front().end());
    out.emplace_front(overdue[peer]);
  }
  while (!aborted_) {
    std::vector<pollfd> waiting;
    for (int peer = 0; peer < std::ssize(by_peer); ++peer) {
      Traffic& traffic = by_peer[peer];
      if (!Advance(peer, traffic)) return false;
      const auto events = static_cast<int16_t>((traffic.out.empty() ? 0 : POLLOUT) |
                                               (traffic.in.empty() ? 0 : POLLIN));
      if (events != 0) waiting.push_back({.fd = sockets_[peer], .events = events, .revents = 0});
    }
    if (waiting.empty()) return true;
    poll(waiting.data(), waiting.size(), kPollMilliseconds);
  }
  return false;
}

bool Links::Flush() {
  std::vector<Traffic> nothing(sockets_.size());
  return Exchange(nothing);
}

}  // namespace rankherd::simulated_gpu
