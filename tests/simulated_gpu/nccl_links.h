// The connections among the ranks of a simulated NCCL communicator: a Unix socket for each pair.
#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <span>
#include <string>
#include <vector>

namespace rankherd::simulated_gpu {

// What one kernel sends to a peer and receives from it, each in order.
struct Traffic {
  std::deque<std::span<const std::byte>> out;
  std::deque<std::span<std::byte>> in;
};

// Only Abort() and aborted() may be called while another call is under way.
class Links {
 public:
  Links(int rank, int size) : rank_(rank), sockets_(size, -1), unsent_(size) {}
  Links(const Links&) = delete;
  ~Links();

  // These three block, and return false if a peer has gone or the links were aborted.
  // `id` is the same on all ranks.
  bool Connect(const std::string& id);
  // `by_peer` is left with what has not been moved. With `hold_back`, outgoing data stays here
  // until the next exchange.
  bool Exchange(std::vector<Traffic>& by_peer, bool hold_back = false);
  bool Flush();

  void Abort() { aborted_ = true; }
  bool aborted() const { return aborted_; }

  // Peers can still read what was sent, and then find this rank gone.
  void Close();

 private:
  bool Advance(int peer, Traffic& traffic) const;

  const int rank_;
  std::vector<int> sockets_;
  std::vector<std::vector<std::byte>> unsent_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace rankherd::simulated_gpu
