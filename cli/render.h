// This file formats cluster statuses and step reports as text for the terminal.
#pragma once

#include <span>
#include <string>

#include "rankherd/v1/progress.pb.h"
#include "rankherd/v1/status.pb.h"

namespace rankherd {

// Returns tables of the nodes and the jobs. If `detailed` is true, each job's actors and error are
// included.
std::string RenderStatus(const v1::ClusterStatus& status, bool detailed);

// Returns one line that describes the step. `history` holds the values of the report's first figure
// so far, and is drawn as a sparkline after that figure.
std::string RenderStep(const v1::StepReport& report, std::span<const double> history = {});

}  // namespace rankherd
