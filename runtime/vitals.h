// Vitals publishes what this process is doing to a page of shared memory, which its agent reads to
// detect hangs.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "runtime/vitals_page.h"

namespace rankherd {

// This class is thread-safe, and none of its methods does I/O.
class Vitals {
 public:
  // Waits counts the process's threads by what they are blocked on.
  struct Waits {
    int for_controller = 0;
    // In a driver, `callers` counts the threads that have used the actor API, `for_replies` those
    // that wait for replies, and `untimed` those that wait for replies without a timeout.
    int callers = 0;
    int for_replies = 0;
    int untimed = 0;
  };

  static Vitals& Get();

  // Returns the vitals page. Before Attach(), this is a private page that no other process reads.
  // It is async-signal-safe.
  static VitalsPage& page();

  // Switches to the page that is shared with the agent, and starts a dedicated heartbeat thread.
  // Call it once, before any vitals are written.
  void Attach(std::shared_ptr<VitalsPage> shared);

  void CountCall();
  void CountReply();
  void ChangeWaits(absl::FunctionRef<void(Waits&)> change);

  // Records that a worker has begun a call. `gang_call` is 0 unless the call went to several
  // ranks.
  void BeginCall(std::string_view role, std::string_view method, int64_t gang_call);
  // If the method has deferred its reply, `replied` is false, and CountReply() follows later.
  void EndCall(bool succeeded, bool replied = true);
  int64_t running_gang_call();
  // Resets the call counters after a recovery, because the new driver counts its calls from 0.
  void ForgetCalls();

  void Declare(const ActivityCell::Declaration& wait);
  void EndDeclaration();

  // Publishes the state of one sequence of collectives or sends. If all VitalsPage::kLanes cells
  // are in use, the lane replaces one that has no operation in flight.
  void PublishLane(const LaneCell& lane);
  void RemoveLane(const LaneKey& key);
  void AppendToRing(const RingCell& entry);
  void PublishDispute(int64_t epoch, std::span<const int64_t> send_bytes,
                      std::span<const int64_t> receive_bytes);

 private:
  struct LaneUse {
    LaneKey key;
    bool busy = false;
  };

  void PublishActivity() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::shared_ptr<VitalsPage> shared_;
  absl::Mutex mutex_;
  ActivityCell activity_ ABSL_GUARDED_BY(mutex_);
  int64_t running_gang_call_ ABSL_GUARDED_BY(mutex_) = 0;
  Waits waits_ ABSL_GUARDED_BY(mutex_);
  std::vector<ActivityCell::Declaration> declarations_ ABSL_GUARDED_BY(mutex_);
  std::vector<LaneUse> lanes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
