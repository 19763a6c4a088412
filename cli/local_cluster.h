// LocalCluster runs a controller and one agent on this machine. They are the same programs that a
// real cluster runs.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/os/subprocess.h"
#include "rankherd/v1/job.pb.h"

namespace rankherd {

// The controller, the agent and their child processes end when this object is destroyed, or when
// the thread that started it exits.
class LocalCluster {
 public:
  struct Options {
    // The folder for the logs of all processes and for the controller's state.
    std::filesystem::path folder;
    std::vector<std::string> controller_flags;
    std::vector<std::string> agent_flags;
  };

  // Starts the controller and the agent, and blocks until the agent has joined.
  static absl::StatusOr<std::unique_ptr<LocalCluster>> Start(const Options& options);
  ~LocalCluster();

  // Sends SIGCONT to the agent if a signal has kept it stopped, and returns whether it did.
  // Otherwise the job's workers would keep running, but the controller would consider them lost.
  // Call this frequently, and from one thread only.
  bool ContinueStoppedAgent();

  // Kills the failed controller, and waits while the agent lets its job save a checkpoint. `pause`
  // should sleep briefly and return whether to keep waiting.
  void SaveWithoutController(absl::FunctionRef<bool()> pause);

  const std::string& address() const { return address_; }

 private:
  LocalCluster() = default;

  std::string address_;
  int stopped_polls_ = 0;
  std::unique_ptr<Subprocess> controller_;
  std::unique_ptr<Subprocess> agent_;
};

// Returns options with the flags of an agent that offers `slots` to the job.
absl::StatusOr<LocalCluster::Options> AgentOptionsFor(const v1::JobSpec& spec, int slots,
                                                      bool share_gpus);

}  // namespace rankherd
