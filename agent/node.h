// A node's devices, and how a process is set up to use its share of them.
#pragma once

#include <sched.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/rpc/tls.h"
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
  // For each GPU, the CPUs of its NUMA node.
  std::vector<cpu_set_t> cpus_near_gpus;
  // See FindOomCounter().
  std::filesystem::path oom_counter;
  std::string token;
  // See AgentOptions::local.
  bool local = false;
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

// While one exists, the calling thread runs on the NUMA node of the launch's GPU. A process that it
// starts inherits those CPUs, and so gets its pinned memory there too. It does nothing if the agent
// may use too few of them for the threads of all workers whose GPUs are on that NUMA node.
class ScopedNumaBinding {
 public:
  ScopedNumaBinding(const Node& node, const wire::Launch& launch);
  ScopedNumaBinding(const ScopedNumaBinding&) = delete;
  ~ScopedNumaBinding();

 private:
  std::optional<cpu_set_t> unbound_;
};

// Those that this process may run on, or fewer if its container has a quota.
int CountCores(const std::filesystem::path& cgroups = "/sys/fs/cgroup");

}  // namespace rankherd
