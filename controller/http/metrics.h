// This file renders the cluster's metrics in the Prometheus text format.
#pragma once

#include <map>
#include <string>

#include "controller/core/state.h"

namespace rankherd {

// The values that the metrics need but that a brief v1::ClusterStatus does not include.
struct DetailedMetrics {
  struct OfJob {
    int suspect_processes = 0;
    // The latest value of each of the job's curves, keyed by the curve's name.
    std::map<std::string, double> curves;
  };

  // The figures of each running job, keyed by job id.
  std::map<std::string, OfJob> running_jobs;
  // The load of each node, keyed by node name.
  std::map<std::string, wire::Load> nodes;
};

DetailedMetrics CollectDetailedMetrics(const ClusterState& state);

std::string RenderMetrics(const v1::ClusterStatus& status, const DetailedMetrics& details);

}  // namespace rankherd
