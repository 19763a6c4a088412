// This file follows a job until it ends, and prints its progress and its errors.
#pragma once

#include <atomic>
#include <filesystem>
#include <string>

#include "cli/console.h"
#include "cli/controller_client.h"

namespace rankherd {

struct FollowOptions {
  std::string job;
  // The job's run folder. This is empty if the folder is not on this machine.
  std::filesystem::path folder;
  // This is true if the cluster ends when this command exits. The command must then keep waiting
  // while --keep-alive holds a failed job's processes.
  bool owns_cluster = false;
  // Once this flag is true, Follow() stops waiting for a controller that does not answer.
  const std::atomic<bool>* interrupted = nullptr;
};

// Returns the status of `job`, or of all jobs if `job` is empty. It retries while the controller
// does not answer.
absl::StatusOr<v1::ClusterStatus> AwaitStatus(const ControllerClient& client,
                                              const std::string& job, Console& console);

// Prints the job's progress, and its error as soon as there is one. Returns the final status when
// the job's processes are gone, or when they are being kept alive on a cluster that is not our own.
absl::StatusOr<v1::JobStatus> Follow(const ControllerClient& client, const FollowOptions& followed,
                                     Console& console);

}  // namespace rankherd
