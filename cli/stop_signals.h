// What each signal to `run` asks of its job.

#pragma once

#include <atomic>
#include <optional>

#include "absl/time/time.h"

namespace rankherd {

class StopSignals {
 public:
  // Comes before any thread is started. From then on, output that nobody reads counts as SIGHUP.
  static void Hold();

  // Waits a moment for a signal. If one comes, returns whether the job is to save before it stops.
  // Only a second SIGINT or SIGTERM says no, since a terminal that closes sends the others often.
  std::optional<bool> Await(absl::Duration timeout);

  // The command is to exit as one that was interrupted.
  const std::atomic<bool>& interrupted() const { return interrupted_; }

 private:
  std::atomic<bool> interrupted_ = false;
  std::optional<absl::Time> first_urged_;
};

}  // namespace rankherd
