// This file describes a node's resources, and chooses the address, device, environment and CPU
// affinity of each process that runs on the node.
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
  // The address on which this node's workers listen.
  std::string host;
  // Whether workers may listen on another address than `host`, so that the other nodes of their job
  // can reach them. This is never true if the user chose `host`.
  bool may_change_host = false;
  std::map<std::string, std::string> labels;
  int slots = 0;
  int gpus = 0;
  int cores = 1;
  // For each GPU, the CPUs of its NUMA node.
  std::vector<cpu_set_t> cpus_near_gpus;
  // The file in which the kernel counts out-of-memory kills. See FindOomCounter().
  std::filesystem::path oom_counter;
  std::string token;
  // Whether `rankherd run` started this agent. See AgentOptions::local.
  bool local = false;
  // A process kills itself if its agent has not renewed its lease for this long.
  absl::Duration lease;
  // The certificate and key with which workers serve TLS. This is unset if TLS is off.
  std::optional<TlsIdentity> identity;
};

// Returns the address on which a worker should listen. An agent on the controller's machine may
// have a loopback address, which the job's node at `peer_host` cannot reach. In that case the
// result is the local address of the route to `peer_host`, if `node.may_change_host` allows it.
std::string HostFor(const Node& node, const std::string& peer_host);

// Returns "cpu" or "cuda:N". If there are more slots than GPUs, slots map to GPUs round-robin.
std::string DeviceFor(const Node& node, const wire::Launch& launch);

// Returns the variables that a process gets in addition to the agent's environment. The job's `env`
// overrides the agent's own variables, which override rankherd's defaults.
std::map<std::string, std::string> EnvironmentFor(const Node& node, const std::string& host,
                                                  const wire::Launch& launch);

// ScopedNumaBinding binds the calling thread to the NUMA node of the launch's GPU until it is
// destroyed. A process started meanwhile inherits the CPU affinity, and so allocates its pinned
// memory on that NUMA node. No binding happens if the agent may use fewer CPUs there than the
// workers on that NUMA node have threads in total.
class ScopedNumaBinding {
 public:
  ScopedNumaBinding(const Node& node, const wire::Launch& launch);
  ScopedNumaBinding(const ScopedNumaBinding&) = delete;
  ~ScopedNumaBinding();

 private:
  std::optional<cpu_set_t> unbound_;
};

// Returns the number of cores that this process may run on, capped by its cgroup's CPU quota.
int CountCores(const std::filesystem::path& cgroups = "/sys/fs/cgroup");

}  // namespace rankherd
