// DeferredCalls tracks the calls whose methods have returned without a reply, and their deadlines.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "common/observer_clock.h"
#include "rankherd/responder.h"
#include "runtime/host/caller.h"

namespace rankherd {

// This class is thread-safe, and must be owned by a shared_ptr.
class DeferredCalls : public std::enable_shared_from_this<DeferredCalls> {
 public:
  // Deadlines are checked at most this often.
  static constexpr absl::Duration kCheckPeriod = absl::Milliseconds(100);

  struct Finished {
    wire::CallHeader header;
    std::shared_ptr<Caller> caller;
    absl::StatusOr<std::string> reply;
    // Whether the call missed its deadline, in which case `reply` is a WORKER_HUNG error.
    bool overdue = false;
    std::function<std::string()> stack = nullptr;
  };

  // `wake` is called whenever TakeFinished() has something new. It must not block.
  explicit DeferredCalls(std::function<void()> wake) : wake_(std::move(wake)) {}

  // Starts to track a call, which must have its reply within `limit`. Returns the actor's handle.
  std::shared_ptr<internal::DeferredCall> Open(const wire::CallHeader& header,
                                               std::shared_ptr<Caller> caller,
                                               absl::Duration limit);

  // Tells the actor that `caller` has cancelled its call `id`, if the actor watches that call.
  void Cancel(const Caller* caller, int64_t id);

  bool empty() const;
  std::vector<Finished> TakeFinished();

  // Finishes the calls that have missed their deadline. Returns what the call with the nearest
  // deadline is doing. Call it regularly while any call is open, since it also advances the clock.
  std::string CheckDeadlines();

  // Forgets all calls, and ignores their replies from now on.
  void Clear();

 private:
  class Handle;

  struct OpenCall {
    wire::CallHeader header;
    std::shared_ptr<Caller> caller;
    absl::Time since;
    absl::Duration limit;
    std::string what;
    std::function<void()> cancel = nullptr;
    std::function<std::string()> stack = nullptr;
  };

  void Finish(int64_t number, absl::StatusOr<std::string> reply, bool overdue)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::function<void()> wake_;
  mutable absl::Mutex mutex_;
  std::map<int64_t, OpenCall> open_ ABSL_GUARDED_BY(mutex_);
  std::vector<Finished> finished_ ABSL_GUARDED_BY(mutex_);
  int64_t opened_ ABSL_GUARDED_BY(mutex_) = 0;
  // Time in which the job was suspended does not count toward a deadline.
  ObserverClock clock_ ABSL_GUARDED_BY(mutex_);
  absl::Time checked_ ABSL_GUARDED_BY(mutex_);
  std::string most_urgent_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
