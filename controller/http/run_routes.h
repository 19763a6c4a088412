// This file answers the requests under /api/runs, which docs/results.md#routes lists.
#pragma once

#include <vector>

#include "common/file.h"
#include "controller/http/http_server.h"
#include "results/run_summary.h"

namespace rankherd {

struct NamedRun {
  std::string id;
  fs::path folder;
};

// A request chooses one of `runs` by its id, which is never used as a path.
absl::StatusOr<HttpResponse> AnswerAboutRuns(const HttpRequest& request,
                                             const std::vector<NamedRun>& runs,
                                             SettingsReader read_settings);

}  // namespace rankherd
