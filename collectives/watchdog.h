// Watchdog is a background thread that advances this process's collectives and polls its CUDA
// events.
//
// The main thread may be in a long computation, or blocked inside CUDA by the very kernel that is
// stuck. Meanwhile guards must still be answered, completed work must still count as progress, and
// asynchronous errors must still be reported.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "collectives/ledger.h"

namespace rankherd {

class Watchdog {
 public:
  // Returns the process's watchdog, and starts its thread on the first call.
  static Watchdog& Get();

  void Watch(Ledger* ledger) ABSL_EXCLUSIVE_LOCKS_REQUIRED(ledgers_mutex);
  void Forget(Ledger* ledger) ABSL_EXCLUSIVE_LOCKS_REQUIRED(ledgers_mutex);
  // The watchdog must be paused while a group connects, because the main thread then uses UCC
  // without the lock.
  void set_paused(bool paused) ABSL_EXCLUSIVE_LOCKS_REQUIRED(ledgers_mutex) { paused_ = paused; }

  // Advances every ledger. A wait in one group must advance all groups, or two ranks that wait in
  // different groups could deadlock.
  void AdvanceAll() ABSL_EXCLUSIVE_LOCKS_REQUIRED(ledgers_mutex);

  // Reports progress when the device reaches `event`. Events must be passed in their stream's
  // order.
  void Follow(std::unique_ptr<StreamEvent> event) ABSL_LOCKS_EXCLUDED(ledgers_mutex);

 private:
  Watchdog();

  // Aborts every communicator, each on its own thread, because one abort may wait for another
  // communicator's kernel. It does not take `ledgers_mutex`, whose holder may be blocked inside
  // CUDA until the abort.
  static void AbortAll();

  // Polls the events and ledgers once. Returns any failure that the main thread has not picked up
  // in time.
  absl::Status PollOnce() ABSL_LOCKS_EXCLUDED(ledgers_mutex);

  // The thread holds this mutex during each poll.
  std::timed_mutex polling_;

  std::vector<Ledger*> ledgers_ ABSL_GUARDED_BY(ledgers_mutex);
  bool paused_ ABSL_GUARDED_BY(ledgers_mutex) = false;
  std::deque<std::unique_ptr<StreamEvent>> events_ ABSL_GUARDED_BY(ledgers_mutex);

  absl::Mutex backends_mutex_ ABSL_ACQUIRED_AFTER(ledgers_mutex);
  std::map<const Ledger*, Backends> backends_ ABSL_GUARDED_BY(backends_mutex_);
};

}  // namespace rankherd
