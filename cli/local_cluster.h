// A controller and one agent on this machine: the same processes that a cluster runs.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/os/subprocess.h"

namespace rankherd {

// Its processes, and theirs, end with this object or with the thread that started it.
class LocalCluster {
 public:
  struct Options {
    // For the logs of all processes, and the controller's state.
    std::filesystem::path folder;
    std::vector<std::string> controller_flags;
    std::vector<std::string> agent_flags;
  };

  // Returns once the agent has joined.
  static absl::StatusOr<std::unique_ptr<LocalCluster>> Start(const Options& options);
  ~LocalCluster();

  // For one thread, to be called often. The job's workers would go on without their agent, and yet
  // be given up as lost. Returns whether it has had to do so.
  bool ContinueStoppedAgent();

  // Ends the controller, which has failed, and waits while the agent lets its job save. `pause`
  // waits a moment, and returns whether to wait on.
  void SaveWithoutController(absl::FunctionRef<bool()> pause);

  const std::string& address() const { return address_; }

 private:
  LocalCluster() = default;

  std::string address_;
  int stopped_polls_ = 0;
  std::unique_ptr<Subprocess> controller_;
  std::unique_ptr<Subprocess> agent_;
};

}  // namespace rankherd
