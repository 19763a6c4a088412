// Looks after this process's collectives and streams while its main thread is elsewhere.
//
// That thread may be deep in a computation, or blocked inside CUDA by the very kernel that is
// stuck. Guards must still be answered, completed work must still count as progress, and an
// asynchronous error must still be reported.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "collectives/ledger.h"

namespace rankherd {

class Watchdog {
 public:
  // Starts its thread on first use.
  static Watchdog& Get();

  void Watch(Ledger* ledger) ABSL_EXCLUSIVE_LOCKS_REQUIRED(ledgers_mutex);
  void Forget(Ledger* ledger) ABSL_EXCLUSIVE_LOCKS_REQUIRED(ledgers_mutex);
  // While a group connects, the main thread uses UCC without the lock.
  void set_paused(bool paused) ABSL_EXCLUSIVE_LOCKS_REQUIRED(ledgers_mutex) { paused_ = paused; }

  // A wait in one group must advance all, or two ranks could each hold up the other.
  void AdvanceAll() ABSL_EXCLUSIVE_LOCKS_REQUIRED(ledgers_mutex);

  // Reports progress once the device reaches the event. Events must come in their stream's order.
  void Follow(std::unique_ptr<StreamEvent> event) ABSL_LOCKS_EXCLUDED(ledgers_mutex);

 private:
  Watchdog();

  // Aborts every communicator, each on a thread of its own: one abort may wait for another's
  // kernel. It does without `ledgers_mutex`, whose holder may be blocked inside CUDA until then.
  static void AbortAll();

  // Returns a failure that the main thread is not going to see.
  absl::Status Patrol() ABSL_LOCKS_EXCLUDED(ledgers_mutex);

  std::vector<Ledger*> ledgers_ ABSL_GUARDED_BY(ledgers_mutex);
  bool paused_ ABSL_GUARDED_BY(ledgers_mutex) = false;
  std::deque<std::unique_ptr<StreamEvent>> events_ ABSL_GUARDED_BY(ledgers_mutex);

  absl::Mutex backends_mutex_ ABSL_ACQUIRED_AFTER(ledgers_mutex);
  std::map<const Ledger*, Backends> backends_ ABSL_GUARDED_BY(backends_mutex_);
};

}  // namespace rankherd
