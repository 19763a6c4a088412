// Shows a job's progress, and then its error, until it is over.
#pragma once

#include <atomic>
#include <filesystem>
#include <string>

#include "cli/console.h"
#include "cli/controller_client.h"

namespace rankherd {

struct Followed {
  std::string job;
  // Empty if it is not on this machine.
  std::filesystem::path folder;
  // The cluster ends with this command, which must therefore outlast processes that are kept alive.
  bool owns_cluster = false;
  // Once it is set, a controller that does not answer is not waited for.
  const std::atomic<bool>* interrupted = nullptr;
};

// The status of one job, or of all, once the controller answers.
absl::StatusOr<v1::ClusterStatus> AwaitStatus(const ControllerClient& client,
                                              const std::string& job, Console& console);

// Prints the error as soon as there is one, and returns once the job's processes are gone.
absl::StatusOr<v1::JobStatus> Follow(const ControllerClient& client, const Followed& followed,
                                     Console& console);

}  // namespace rankherd
