#include "agent/node.h"

#include <sched.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/address.h"
#include "common/process.h"

namespace rankherd {

std::string DeviceFor(const Node& node, const wire::Launch& launch) {
  return launch.use_gpu() ? absl::StrCat("cuda:", launch.slot() % node.gpus) : "cpu";
}

std::map<std::string, std::string> EnvironmentFor(const Node& node, const wire::Launch& launch) {
  const int threads = launch.slot() < 0 ? 1 : std::max(1, node.cores / node.slots);
  std::map<std::string, std::string> env = {
      {"OMP_NUM_THREADS", absl::StrCat(threads)},
      // Idle OpenMP threads otherwise spin for 200 ms, on cores that another worker needs.
      {"KMP_BLOCKTIME", "1"},
      // UCX's own handler would take crashes away from the one that prints a stack.
      {"UCX_ERROR_SIGNALS", ""},
  };
  if (IsLoopback(node.host)) {
    // Left alone, both libraries listen on every interface.
    env["UCX_TLS"] = "self,sm";
    env["NCCL_SOCKET_IFNAME"] = "lo";
  }
  if (launch.use_gpu() && node.slots > node.gpus) {
    // NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
    env["NCCL_HOSTID"] = absl::StrCat(node.name, "-", launch.process());
  }
  std::erase_if(env, [](const auto& entry) { return GetEnv(entry.first.c_str()).has_value(); });
  for (const auto& [name, value] : launch.env()) env[name] = value;
  env["RANKHERD_JOB"] = launch.assignment().job();
  return env;
}

int CountCores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

}  // namespace rankherd
