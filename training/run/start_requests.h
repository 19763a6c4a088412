// A run folder's record of the commands whose jobs have yet to begin.
//
// A job records its settings in the run's history only once it has loaded its inputs, which may be
// hours after the command. If it is stopped before that, `--resume` finds its overrides here.

#pragma once

#include <optional>

#include "absl/time/time.h"
#include "common/file.h"
#include "rankherd/stored/run.pb.h"
#include "rankherd/wire/run_request.pb.h"

namespace rankherd {

// Returns whether it has made a new record. A command may not be allowed to write to the folder.
bool RecordStartRequest(const fs::path& run, const wire::RunRequest& request);

// For a job that has been refused.
void ForgetStartRequest(const fs::path& run, const wire::RunRequest& request);

// For when a job has begun.
void ForgetAllStartRequests(const fs::path& run);

struct StartRequest {
  absl::Time time;
  stored::Period period;
};

std::optional<StartRequest> LatestStartRequest(const fs::path& run);

}  // namespace rankherd
