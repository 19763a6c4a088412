// GenerationRouter decides which replica of the rollout serves each generation request.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <vector>

namespace rankherd {

// A request waits here until some replica has room, and then goes to the one with the fewest
// unfinished samples. The router does no I/O and reads no clock.
class GenerationRouter {
 public:
  struct Assignment {
    int64_t request;
    int replica;
  };

  // A replica has room for `rows` samples, unless it has reported that samples are waiting in it.
  GenerationRouter(int replicas, int64_t rows) : replicas_(replicas), rows_(rows) {}

  // Queues a request. Requests with the same nonzero `conversation` all go to one replica, whether
  // it has room or not, because that replica has their common prefix in its cache.
  void Add(int64_t request, int samples, int64_t conversation);
  // Returns the requests that can go to their replicas now, oldest first.
  std::vector<Assignment> Assign();

  void FinishSample(int64_t request);
  // Forgets a request, and returns its replica if it has one.
  std::optional<int> Remove(int64_t request);
  void ReportWaiting(int replica, int samples) { replicas_[replica].is_full = samples > 0; }
  // Call this when the replicas have emptied their caches.
  void ForgetConversations() { conversations_.clear(); }

  bool has_backlog() const { return !backlog_.empty(); }
  bool IsBusy(int replica) const { return replicas_[replica].samples > 0; }

 private:
  struct Replica {
    int64_t samples = 0;
    bool is_full = false;
  };
  struct Entry {
    int samples;
    int64_t conversation;
    std::optional<int> replica = {};
  };

  std::optional<int> ReplicaFor(const Entry& entry) const;
  void Place(int64_t request, int replica);

  std::vector<Replica> replicas_;
  const int64_t rows_;
  std::map<int64_t, Entry> entries_;
  std::deque<int64_t> backlog_;
  // The assignments that Assign() has not returned yet.
  std::vector<Assignment> placed_;
  std::map<int64_t, int> conversations_;
};

}  // namespace rankherd
