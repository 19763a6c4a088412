#include "agent/agent.h"

#include <unistd.h>

#include <csignal>
#include <thread>

#include "agent/gpus.h"
#include "agent/reachability.h"
#include "agent/session.h"
#include "common/log.h"
#include "common/os/oom_watch.h"
#include "common/os/process.h"
#include "common/os/shared_memory.h"
#include "common/os/socket_link.h"
#include "common/os/subprocess.h"
#include "common/rpc/token.h"
#include "common/status.h"
#include "common/text.h"

namespace rankherd {
namespace {

absl::StatusOr<Node> SurveyNode(const AgentOptions& options, const Gpus& gpus) {
  Node node;
  node.name = options.name;
  node.labels = options.labels;
  node.may_change_host = options.host.empty() && (options.insecure || options.trust);
  node.gpus = gpus.visible();
  for (int gpu = 0; gpu < node.gpus; ++gpu) node.cpus_near_gpus.push_back(gpus.CpusNear(gpu));
  node.slots = options.slots.value_or(std::max(node.gpus, 1));
  node.cores = CountCores();

  // The extra time makes the lease longer than the one second between two renewals.
  node.lease = options.controller_timeout + absl::Seconds(2);
  node.oom_counter = FindOomCounter();
  if (node.gpus > 0 && node.slots > node.gpus && !options.share_gpus) {
    return Invalid("this node has ", Count(node.gpus, "GPU"), " for ", node.slots,
                   " slots; use fewer (for `run`, a lower dp or `placement: colocated`), or pass "
                   "--share-gpus");
  }
  node.local = options.local;
  RH_ASSIGN(node.token, LoadToken());
  if (options.trust) {
    RH_ASSIGN(node.identity, MakeWorkerIdentity());
  }
  return node;
}

// Returns the address on which workers will listen. Returns UNAVAILABLE while the controller's name
// does not resolve or there is no route to it, and INVALID_ARGUMENT for an unusable address.
absl::StatusOr<std::string> ChooseHost(const AgentOptions& options) {
  RH_ASSIGN(std::string host,
            options.host.empty() ? LocalHostToward(options.controller) : options.host);
  if (Address{.host = host}.IsWildcard())
    return Invalid("--address must be one that other nodes can connect to, not ", host);
  RH_TRY(CheckExposure(host, options.insecure || options.trust));
  if (const absl::Status status = Listen(host).status(); !status.ok())
    return Invalid(status.message(), "; --address must be one of this machine's");
  return host;
}

absl::Status ServeController(const AgentOptions& options, Node node, const Gpus& gpus,
                             LogStore& logs, SaveRoster& roster, const SocketLink& sweeper,
                             const std::stop_token& stop) {
  GpuLeakChecker slots(gpus, node.slots);
  LoadMonitor load(gpus, node.cores, slots);
  const ControllerLink link = {options.controller.ToString(), options.trust,
                               options.controller_timeout, sweeper};
  for (absl::Status last; !stop.stop_requested(); absl::SleepFor(absl::Milliseconds(200))) {
    const absl::StatusOr<std::string> host = ChooseHost(options);
    if (absl::IsInvalidArgument(host.status())) return host.status();
    if (std::exchange(last, host.status()) != host.status() && !host.ok())
      RH_LOG(kWarning, "waiting for the controller: ", last.message());
    if (!host.ok()) continue;
    node.host = *host;
    const absl::Status ended = RunSession(link, {node, logs, slots, roster}, load, stop);
    if (stop.stop_requested()) break;
    if (absl::IsInvalidArgument(ended) || absl::IsUnauthenticated(ended)) {
      return Prefixed("the controller refused this agent", ended);
    }
    RH_LOG(kWarning, "lost the controller, and stopped its processes: ", ended.message());
  }
  return absl::OkStatus();
}

// Blocks until the agent should exit. Every stop signal asks the jobs on this node to save and
// stop. After SIGUSR1 the agent keeps running. After any other signal it waits for the saves and
// then exits, and a further SIGINT or SIGTERM cuts that wait short.
void AwaitShutdown(SaveRoster& roster, bool local) {
  int signal = AwaitStopSignal();
  for (; signal == SIGUSR1; signal = AwaitStopSignal()) roster.AskAll();
  if ((signal == SIGINT && local) || !roster.CanStillSave()) return;
  RH_LOG(kInfo, "waiting for its jobs to save and stop; another signal ends them now");
  roster.AskAll();
  for (const absl::Time deadline = absl::Now() + kWindDownTimeout;
       roster.CanStillSave() && absl::Now() < deadline;) {
    signal = AwaitStopSignal(absl::Milliseconds(20));
    if (signal == SIGINT || signal == SIGTERM) return;
  }
}

}  // namespace

absl::Status RunAgent(const AgentOptions& options) {
  const Gpus gpus = options.cpu_only || RANKHERD_WITH_CUDA == 0 ? Gpus() : Gpus::Find();
  RH_ASSIGN(const Node node, SurveyNode(options, gpus));
  LogStore logs(fs::absolute(options.logs), options.log_cap_bytes, options.log_total_bytes);
  RH_TRY(MakeFolders(logs.folder()));
  RH_LOG(kInfo, "node ", node.name, " offers ",
         Count(node.slots, node.gpus > 0 ? "cuda slot" : "cpu slot"), "; logs go to ",
         logs.folder().string());
  // systemd and container runtimes kill the sweeper together with its agent.
  RemoveAbandonedFiles();
  RH_ASSIGN(const auto sweeper_link, SocketLink::Pair());
  RH_ASSIGN(const auto sweeper,
            Subprocess::Start({.argv = {(ProgramFolder() / "rankherd-sweeper").string()},
                               .link_fd = sweeper_link.second.get(),
                               .own_session = true,
                               .orphan_signal = SIGCONT}));
  absl::Status result;
  // A local job runs entirely on this node, so a short time without progress shows it to be stuck.
  SaveRoster roster(options.local ? absl::Seconds(3) : options.controller_timeout);
  {
    const std::jthread connection([&](const std::stop_token& stop) {
      result = ServeController(options, node, gpus, logs, roster, sweeper_link.first, stop);
      kill(getpid(), SIGINT);  // This signal makes AwaitShutdown() return.
    });
    AwaitShutdown(roster, options.local);
  }
  return result;
}

}  // namespace rankherd
