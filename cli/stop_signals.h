// StopSignals turns the signals that `rankherd run` receives into requests to stop its job.

#pragma once

#include <atomic>
#include <optional>

#include "absl/time/time.h"

namespace rankherd {

class StopSignals {
 public:
  // `has_steps` says whether the job has anything to save before it stops.
  explicit StopSignals(bool has_steps = true) : has_steps_(has_steps) {}

  // Blocks the stop signals so that Await() can receive them. Call this before starting any thread.
  // From then on, SIGPIPE is treated as SIGHUP.
  static void Hold();

  // Waits up to `timeout` for a signal. Returns nullopt if none came, and otherwise whether the job
  // should save before it stops. Only a second SIGINT or SIGTERM skips the save. Other signals
  // never do, because a terminal that is closing sends them repeatedly.
  std::optional<bool> Await(absl::Duration timeout);

  // Returns a flag that becomes true when the command should exit with ExitCode::kInterrupted.
  const std::atomic<bool>& interrupted() const { return interrupted_; }

 private:
  const bool has_steps_;
  std::atomic<bool> interrupted_ = false;
  std::optional<absl::Time> first_stop_signal_;
};

}  // namespace rankherd
