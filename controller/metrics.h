// The cluster's figures in Prometheus's text format.
#pragma once

#include <map>
#include <string>

#include "controller/state.h"

namespace rankherd {

// What a brief status leaves out.
struct RunningJobFigures {
  int suspect_processes = 0;
  // The latest value of each curve.
  std::map<std::string, double> curves;
};

// By job id.
std::map<std::string, RunningJobFigures> MeasureRunningJobs(const ClusterState& state);

std::string RenderMetrics(const v1::ClusterStatus& status,
                          const std::map<std::string, RunningJobFigures>& running);

}  // namespace rankherd
