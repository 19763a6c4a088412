// Statuses, steps and errors as text for people.
#pragma once

#include <span>
#include <string>

#include "rankherd/v1/progress.pb.h"
#include "rankherd/v1/status.pb.h"

namespace rankherd {

// With `detailed`, each job's actors and its error too.
std::string RenderStatus(const v1::ClusterStatus& status, bool detailed);

// One line. A `history` of the first figure is drawn after that figure.
std::string RenderStep(const v1::StepReport& report, std::span<const double> history = {});

}  // namespace rankherd
