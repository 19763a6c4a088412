// How an actor or a driver shows that it is slow, and not hung.
//
// A process that has work, and makes no progress for `timeouts.progress`, fails its job as
// WORKER_HUNG. Calls, replies and collectives are progress by themselves, and waiting for one of
// them is never the waiter's fault. Whatever else may take that long must say so here.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/time/time.h"

namespace rankherd {

// Call it for each piece of a long computation. From any thread; it takes a few nanoseconds.
void ReportProgress();

// While one exists, the process may go without progress for longer. The innermost counts, and only
// on the main thread. `what` is shown in status and errors, as in "reading model.safetensors".
class DeclaredWait {
 public:
  // The job's `timeouts.io` and `timeouts.startup`. An actor's constructor already has the second.
  enum class Limit : uint8_t { kIo, kStartup };

  DeclaredWait(Limit limit, std::string_view what);
  DeclaredWait(absl::Duration limit, std::string_view what);
  ~DeclaredWait();

  DeclaredWait(const DeclaredWait&) = delete;
  DeclaredWait& operator=(const DeclaredWait&) = delete;
};

}  // namespace rankherd
