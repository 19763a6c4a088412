// The cluster's figures in Prometheus's text format.
#pragma once

#include <map>
#include <string>

#include "controller/core/state.h"

namespace rankherd {

// What a brief status leaves out.
struct FineFigures {
  struct OfJob {
    int suspect_processes = 0;
    // The latest value of each.
    std::map<std::string, double> curves;
  };

  // By id.
  std::map<std::string, OfJob> running_jobs;
  // By name.
  std::map<std::string, wire::Load> nodes;
};

FineFigures MeasureFinely(const ClusterState& state);

std::string RenderMetrics(const v1::ClusterStatus& status, const FineFigures& fine);

}  // namespace rankherd
