// This file fetches the data sets that a job names for the package `datasets`.
#pragma once

#include "absl/status/status.h"
#include "rankherd/v1/job.pb.h"

namespace rankherd {

// Replaces each such name in `spec` by a Parquet file in that package's cache.
absl::Status FetchDatasets(v1::JobSpec& spec);

}  // namespace rankherd
