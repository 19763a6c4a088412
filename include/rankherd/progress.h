// This file lets an actor or a driver show the hang detector that it is slow but still working.
//
// If a process has work and makes no progress for `timeouts.progress`, its job fails as
// WORKER_HUNG. Calls, replies and collectives count as progress automatically, and a process that
// waits for one of them is never blamed. Any other work that may take that long must use the
// functions here.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/time/time.h"

namespace rankherd {

// Tells the hang detector that this process has advanced. Call it after each piece of a long
// computation. It is thread-safe, and takes a few nanoseconds.
void ReportProgress();

// While a DeclaredWait exists, its limit replaces `timeouts.progress` as the time that the process
// may go without progress. It only has an effect on the main thread, and if waits are nested, the
// innermost applies. `what` appears in status and errors, as in "reading model.safetensors".
class DeclaredWait {
 public:
  // These select the job's `timeouts.io` or `timeouts.startup` as the limit. An actor's constructor
  // already runs under `timeouts.startup`.
  enum class Limit : uint8_t { kIo, kStartup };

  DeclaredWait(Limit limit, std::string_view what);
  DeclaredWait(absl::Duration limit, std::string_view what);
  ~DeclaredWait();

  DeclaredWait(const DeclaredWait&) = delete;
  DeclaredWait& operator=(const DeclaredWait&) = delete;
};

}  // namespace rankherd
