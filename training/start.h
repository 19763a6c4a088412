// This file does the work of Training::Start() and JobRun::Open() that follows ReceiveRun(). A
// Python driver is imported in between, from the files that the job has received.
#pragma once

#include <memory>

#include "rankherd/training.h"
#include "training/run/claimed_run.h"

namespace rankherd {

// Pass an error of either function to ConcludeFailedStart().
absl::StatusOr<std::unique_ptr<Training>> StartTraining(Job& job, ReceivedRun received);
absl::StatusOr<std::unique_ptr<JobRun>> OpenJobRun(Job& job, ReceivedRun received);

}  // namespace rankherd
