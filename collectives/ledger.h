// One communicator's collectives, from their start to their completion.
//
//   on the CPU:   started ──guard agrees──▶ data moves ──▶ complete
//   on a stream:  started ──┬─ guard agrees ───────────────────────┬─▶ complete
//                           └─ enqueued ──▶ reached ──▶ event fires ┘
//
// Each change is published in the vitals. A collective whose guard disagrees stays where it is: no
// rank can tell who is wrong, and the controller, which sees all records, ends the job.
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

// One for all ledgers, as they share UCC's context. Never held across a wait.
ABSL_CONST_INIT inline absl::Mutex ledgers_mutex(absl::kConstInit);

// For the worker's main thread, apart from Abort() and the watchdog's methods.
class Ledger {
 public:
  // By sending and receiving rank, or (0, 0) for the lane of the whole group.
  using LaneId = std::pair<int, int>;

  struct Ticket {
    LaneId lane;
    int64_t sequence = 0;
  };

  explicit Ledger(const Rendezvous& group);
  ~Ledger();

  // Recorded as the group's first collective, so that a rank which never joins is named.
  absl::Status Connect(absl::FunctionRef<absl::StatusOr<Backends>()> connect);

  absl::StatusOr<Ticket> Start(const Collective& collective, std::string_view label);
  // On a stream, this only holds back the kernels that come after it.
  absl::Status Wait(const Ticket& ticket);
  // Blocks until all that has been started is agreed and complete.
  absl::Status Settle();
  void Abort() const;

  // For the watchdog. Does all that can be done without blocking.
  void Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(ledgers_mutex);
  // A failure that was found before `time`, and that the main thread has not come across. Given
  // once.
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
    // The highest that is waited for.
    int64_t awaited = 0;
  };

  Lane& LaneOf(LaneId id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(ledgers_mutex);
  Entry& Enter(Lane& lane, RecordCell record, const Collective& collective)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(ledgers_mutex);
  absl::Status Launch(const Ticket& ticket, const Collective& collective);
  absl::Status AwaitOnHost(const Ticket& ticket);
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
  // Null in a group of one. Constant once connected.
  Backends backends_;

  std::map<LaneId, Lane> lanes_ ABSL_GUARDED_BY(ledgers_mutex);
  // The first sticks.
  absl::Status failure_ ABSL_GUARDED_BY(ledgers_mutex);
  absl::Time unclaimed_since_ ABSL_GUARDED_BY(ledgers_mutex) = absl::InfiniteFuture();
};

// `status`, with the collective's name before its message and in its evidence.
absl::Status InCollective(const RecordCell& record, const absl::Status& status);

}  // namespace rankherd
