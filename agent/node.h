// A node's devices, and how a process is set up to use its share of them.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "common/tls.h"
#include "rankherd/wire/control.pb.h"

namespace rankherd {

struct Node {
  std::string name;
  // Where this node's workers listen.
  std::string host;
  // Nobody chose `host`, and workers may leave it for an address that their job's other nodes
  // reach.
  bool may_change_host = false;
  std::map<std::string, std::string> labels;
  int slots = 0;
  int gpus = 0;
  int cores = 1;
  // See FindOomCounter().
  std::filesystem::path oom_counter;
  std::string token;
  // A process ends itself after this long without a word from the agent.
  absl::Duration lease;
  // With which its workers serve TLS, if they do.
  std::optional<TlsIdentity> identity;
};

// Where a worker listens. An agent beside its controller may have reached that over loopback, which
// is of no use to a job that also has a node at `peer_host`.
std::string HostFor(const Node& node, const std::string& peer_host);

// "cpu" or "cuda:N". Slots beyond the count of GPUs share them in turn.
std::string DeviceFor(const Node& node, const wire::Launch& launch);

// What is set on top of the agent's environment. Defaults yield to the agent's own variables, and
// both to the job's.
std::map<std::string, std::string> EnvironmentFor(const Node& node, const std::string& host,
                                                  const wire::Launch& launch);

// Those that this process may run on, or fewer if its container has a quota.
int CountCores(const std::filesystem::path& cgroups = "/sys/fs/cgroup");

}  // namespace rankherd
