// A node's devices, and how a process is set up to use its share of them.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "absl/time/time.h"
#include "rankherd/wire/control.pb.h"

namespace rankherd {

struct Node {
  std::string name;
  // Where this node's workers listen.
  std::string host;
  int slots = 0;
  int gpus = 0;
  int cores = 1;
  // See FindOomCounter().
  std::filesystem::path oom_counter;
  std::string token;
  absl::Duration controller_timeout;
};

// "cpu" or "cuda:N". Slots beyond the count of GPUs share them in turn.
std::string DeviceFor(const Node& node, const wire::Launch& launch);

// What is set on top of the agent's environment. Defaults yield to the agent's own variables, and
// both to the job's.
std::map<std::string, std::string> EnvironmentFor(const Node& node, const wire::Launch& launch);

int CountCores();

}  // namespace rankherd
