// A Ledger tracks one communicator's collectives from their start to their completion.
//
//   on the CPU:   started ──guard agrees──▶ data moves ──▶ complete
//   on a stream:  started ──┬─ guard agrees ───────────────────────┬─▶ complete
//                           └─ enqueued ──▶ reached ──▶ event fires ┘
//
// Each change of state is published in the vitals, the shared memory that the node's agent reads.
// If a guard finds a mismatch, its collective stays pending. No rank can tell which rank is wrong,
// so the controller, which sees the records of all ranks, ends the job.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "collectives/backend.h"
#include "collectives/guard.h"
#include "rankherd/actor.h"

namespace rankherd {

// All ledgers share one mutex, because they share UCC's context. It is never held during a wait.
ABSL_CONST_INIT inline absl::Mutex ledgers_mutex(absl::kConstInit);

// Only the worker's main thread may use a Ledger, except for Abort() and the watchdog's methods.
class Ledger {
 public:
  // A lane is a sequence of operations that complete in order. Sends have one lane for each
  // (sender, receiver) pair, and the collectives of the whole group use the lane (0, 0).
  using LaneId = std::pair<int, int>;

  struct Ticket {
    LaneId lane;
    int64_t sequence = 0;
  };

  explicit Ledger(const Rendezvous& group);
  ~Ledger();

  // Calls `connect`, and records it as the group's first collective, so that a hang report can name
  // a rank that never joins.
  absl::Status Connect(absl::FunctionRef<absl::StatusOr<Backends>()> connect);

  absl::StatusOr<Ticket> Start(const Collective& collective, std::string_view label);
  // Waits for a collective. On a CUDA stream the host does not block, and only later kernels wait.
  absl::Status Wait(const Ticket& ticket);
  // Blocks until a collective has passed its guard and is complete.
  absl::Status AwaitOnHost(const Ticket& ticket);
  // Returns the ticket of the whole group's latest collective.
  Ticket Latest();
  // Blocks until every collective started so far has passed its guard and is complete.
  absl::Status Settle();
  void Abort() const;

  // Advances all guards and transfers as far as possible without blocking. The watchdog calls this.
  void Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(ledgers_mutex);
  // Returns a failure that was found before `time` and that the main thread has not yet seen, or
  // OK. The watchdog calls this, and gets each failure only once.
  absl::Status TakeFailureOlderThan(absl::Time time) ABSL_EXCLUSIVE_LOCKS_REQUIRED(ledgers_mutex);
  const Backends& backends() const { return backends_; }

 private:
  struct Entry {
    RecordCell record;
    Collective collective;
    bool moves_data;
    std::optional<Guard> guard = {};
    std::unique_ptr<StreamEvent> input_ready = {};
    std::unique_ptr<Transfer> transfer = {};
    bool disputed = false;
  };

  struct Lane {
    int64_t started() const { return completed + std::ssize(pending); }

    LaneKey key;
    int64_t completed = 0;
    std::deque<Entry> pending = {};
    int64_t agreed = 0;
    bool front_reached = false;
    // The highest sequence number that the host or the compute stream waits for.
    int64_t awaited = 0;
  };

  Lane& LaneOf(LaneId id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(ledgers_mutex);
  Entry& Enter(Lane& lane, RecordCell record, const Collective& collective)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(ledgers_mutex);
  absl::Status Launch(const Ticket& ticket, const Collective& collective);
  absl::Status AdvanceGuards(Lane& lane) ABSL_EXCLUSIVE_LOCKS_REQUIRED(ledgers_mutex);
  absl::Status AdvanceTransfers(Lane& lane) ABSL_EXCLUSIVE_LOCKS_REQUIRED(ledgers_mutex);
  void Publish(const Lane& lane) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(ledgers_mutex);
  void Fail(const RecordCell& record, const absl::Status& status)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(ledgers_mutex);
  absl::Status ClaimFailure() ABSL_EXCLUSIVE_LOCKS_REQUIRED(ledgers_mutex);
  bool on_stream() const { return backends_.data != nullptr && backends_.data->on_stream(); }

  const std::string group_;
  const int64_t epoch_;
  const int rank_;
  const int size_;
  // The back ends are null in a group of one. They do not change after Connect().
  Backends backends_;

  std::map<LaneId, Lane> lanes_ ABSL_GUARDED_BY(ledgers_mutex);
  // The first failure. Later failures do not replace it.
  absl::Status failure_ ABSL_GUARDED_BY(ledgers_mutex);
  absl::Time unclaimed_since_ ABSL_GUARDED_BY(ledgers_mutex) = absl::InfiniteFuture();
};

// Returns `status` with the collective's name added to the start of its message and to its
// evidence.
absl::Status InCollective(const RecordCell& record, const absl::Status& status);

}  // namespace rankherd
