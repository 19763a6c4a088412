#include "agent/node.h"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "common/file.h"
#include "common/os/process.h"
#include "common/rpc/address.h"

namespace rankherd {

namespace {

// Returns the cgroup's CPU quota in cores, or infinity if there is no quota.
double CpuQuota(const fs::path& cgroups) {
  // cgroup v2 has the quota and the period in one file, and cgroup v1 has a file for each.
  std::istringstream numbers(
      absl::StrCat(ReadFile(cgroups / "cpu.max", 100).value_or(""),
                   ReadFile(cgroups / "cpu/cpu.cfs_quota_us", 100).value_or(""),
                   ReadFile(cgroups / "cpu/cpu.cfs_period_us", 100).value_or("")));
  double quota = 0;
  double period = 0;
  numbers >> quota >> period;
  return quota > 0 && period > 0 ? quota / period : HUGE_VAL;
}

int ThreadsFor(const Node& node, const wire::Launch& launch) {
  return launch.slot() < 0 ? 1 : std::max(1, node.cores / node.slots);
}

}  // namespace

std::string HostFor(const Node& node, const std::string& peer_host) {
  if (!node.may_change_host || peer_host.empty() || !IsLoopback(node.host)) return node.host;
  return LocalHostToward({.host = peer_host, .port = 1}).value_or(node.host);
}

std::string DeviceFor(const Node& node, const wire::Launch& launch) {
  return launch.use_gpu() ? absl::StrCat("cuda:", launch.slot() % node.gpus) : "cpu";
}

std::map<std::string, std::string> EnvironmentFor(const Node& node, const std::string& host,
                                                  const wire::Launch& launch) {
  std::map<std::string, std::string> env = {
      {"OMP_NUM_THREADS", absl::StrCat(ThreadsFor(node, launch))},
      // Idle OpenMP threads otherwise spin for 200 ms, on cores that another worker needs.
      {"KMP_BLOCKTIME", "1"},
      // UCX's crash handler would replace rankherd's handler, which records a stack trace.
      {"UCX_ERROR_SIGNALS", ""},
      // rankherd uses UCX only for host memory. UCX's CUDA modules would intercept the CUDA calls
      // of LibTorch's allocator.
      {"UCX_MODULES", "^cuda"},
      // ZeRO's collectives run concurrently with collectives on other communicators. NCCL allows
      // that only if every rank launches them in the same order.
      {"NCCL_LAUNCH_ORDER_IMPLICIT", "1"},
      // NCCL would register the buffers of a captured collective, and assumes that each is one
      // allocation. LibTorch's expandable segments are not.
      {"NCCL_GRAPH_REGISTER", "0"},
      // This makes CUDA number the GPUs in the same order as NVML and nvidia-smi.
      {"CUDA_DEVICE_ORDER", "PCI_BUS_ID"},
  };
  if (IsLoopback(host)) {
    // By default, UCX and NCCL listen on every interface, not only on loopback.
    env["UCX_TLS"] = "self,sm";
    env["NCCL_SOCKET_IFNAME"] = "lo";
  }
  // UCX patches mmap and its relatives when it is loaded, and spins for 5 ms after each patch,
  // which more than doubles a worker's start-up time. Only RDMA's registration cache needs those
  // hooks.
  if (!Exists("/dev/infiniband")) env["UCX_MEM_MMAP_HOOK_MODE"] = "none";
  if (launch.use_gpu() && node.slots > node.gpus) {
    // NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
    env["NCCL_HOSTID"] = absl::StrCat(node.name, "-", launch.process());
  }
  std::erase_if(env, [](const auto& entry) { return GetEnv(entry.first.c_str()).has_value(); });
  for (const auto& [name, value] : launch.env()) env[name] = value;
  env["RANKHERD_JOB"] = launch.assignment().job();
  return env;
}

ScopedNumaBinding::ScopedNumaBinding(const Node& node, const wire::Launch& launch) {
  cpu_set_t allowed;
  if (!launch.use_gpu() || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  const cpu_set_t& own = node.cpus_near_gpus.at(launch.slot() % node.gpus);
  int threads = 0;
  for (int slot = 0; slot < node.slots; ++slot) {
    if (CPU_EQUAL(&own, &node.cpus_near_gpus.at(slot % node.gpus)))
      threads += ThreadsFor(node, launch);
  }
  cpu_set_t near;
  CPU_AND(&near, &allowed, &own);
  if (CPU_COUNT(&near) >= threads && sched_setaffinity(0, sizeof near, &near) == 0)
    unbound_ = allowed;
}

ScopedNumaBinding::~ScopedNumaBinding() {
  if (unbound_) sched_setaffinity(0, sizeof *unbound_, &*unbound_);
}

int CountCores(const fs::path& cgroups) {
  cpu_set_t cores;
  const int allowed = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
  return static_cast<int>(std::clamp<double>(CpuQuota(cgroups), 1, allowed));
}

}  // namespace rankherd
