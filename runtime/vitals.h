// Writes what this process is doing to the page that its agent reads.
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

// Thread-safe. No method does I/O.
class Vitals {
 public:
  // What a process's threads are blocked on.
  struct Waits {
    int for_controller = 0;
    // Of a driver's threads: those that have used the actor API, those that wait for replies, and
    // those that do so with no timeout.
    int callers = 0;
    int for_replies = 0;
    int for_ever = 0;
  };

  static Vitals& Get();

  // Until Attach(), one that nobody else reads. Safe in a signal handler.
  static VitalsPage& page();

  // Starts the heartbeat, on a thread that does nothing else. Call once, before anything is
  // written.
  void Attach(std::shared_ptr<VitalsPage> shared);

  void CountCall();
  void CountReply();
  void ChangeWaits(absl::FunctionRef<void(Waits&)> change);

  // For a worker. `gang_call` is 0 unless the call went to the whole gang.
  void BeginCall(std::string_view role, std::string_view method, int64_t gang_call);
  void EndCall(bool succeeded);
  int64_t running_gang_call();
  // A new driver counts from 0.
  void ForgetCalls();

  void Declare(const ActivityCell::Declaration& wait);
  void EndDeclaration();

  // Past VitalsPage::kLanes, a lane takes the place of one in which nothing is under way.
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
