// This file keeps start requests: records, in a run folder, of commands whose jobs have not begun.
//
// A job records its settings in the run's history only after it has loaded its inputs, which may be
// hours after the command. If the job is stopped before that, `--resume` finds its overrides here.

#pragma once

#include <optional>

#include "absl/time/time.h"
#include "common/file.h"
#include "rankherd/stored/run.pb.h"
#include "rankherd/wire/run_request.pb.h"

namespace rankherd {

// Records the overrides of `request`, and returns whether a new record was created. A failure to
// write only returns false, because the command may not be allowed to write to the folder.
bool RecordStartRequest(const fs::path& run, const wire::RunRequest& request);

// Deletes the record of `request`. Call this when its job has been rejected.
void ForgetStartRequest(const fs::path& run, const wire::RunRequest& request);

// Deletes all of the folder's start requests. Call this when a job has begun.
void ForgetAllStartRequests(const fs::path& run);

struct StartRequest {
  absl::Time time;
  stored::Period period;
};

std::optional<StartRequest> LatestStartRequest(const fs::path& run);

}  // namespace rankherd
