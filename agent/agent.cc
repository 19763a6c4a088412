#include "agent/agent.h"

#include <unistd.h>

#include <csignal>
#include <thread>

#include "agent/gpus.h"
#include "agent/session.h"
#include "common/log.h"
#include "common/oom_watch.h"
#include "common/process.h"
#include "common/socket_link.h"
#include "common/status.h"
#include "common/subprocess.h"
#include "common/text.h"
#include "common/token.h"

namespace rankherd {
namespace {

absl::StatusOr<Node> SurveyNode(const AgentOptions& options) {
  Node node;
  node.name = options.name;
  node.host = options.host;
  node.gpus = options.cpu_only ? 0 : CountGpus();
  node.slots = options.slots.value_or(std::max(node.gpus, 1));
  node.cores = CountCores();
  node.controller_timeout = options.controller_timeout;
  node.oom_counter = FindOomCounter();
  if (node.gpus > 0 && node.slots > node.gpus && !options.share_gpus) {
    return Invalid("this node has ", Count(node.gpus, "GPU"), " for ", node.slots,
                   " slots; use fewer (for `run`, a lower dp or `placement: colocated`), or pass "
                   "--share-gpus");
  }
  RH_ASSIGN(node.token, LoadToken());
  return node;
}

absl::Status ServeController(const Node& node, const std::string& controller, LogStore& logs,
                             const std::stop_token& stop) {
  while (true) {
    Log("waiting for the controller at ", controller);
    const absl::Status ended = RunSession(node, controller, logs, stop);
    if (stop.stop_requested()) return absl::OkStatus();
    if (absl::IsInvalidArgument(ended) || absl::IsUnauthenticated(ended)) {
      return Prefixed("the controller refused this agent", ended);
    }
    Log("lost the controller, and stopped its processes: ", ended.message());
    absl::SleepFor(absl::Milliseconds(200));
  }
}

}  // namespace

absl::Status RunAgent(const AgentOptions& options) {
  RH_ASSIGN(const Node node, SurveyNode(options));
  LogStore logs(fs::absolute(options.logs), options.log_cap_bytes);
  RH_TRY(MakeFolders(logs.folder()));
  Log("node ", node.name, " offers ", Count(node.slots, node.gpus > 0 ? "cuda slot" : "cpu slot"),
      "; logs go to ", logs.folder().string());
  RH_ASSIGN(const auto lifeline, SocketLink::Pair());
  RH_ASSIGN(const auto sweeper,
            Subprocess::Start({.argv = {(ProgramFolder() / "rankherd-sweeper").string()},
                               .link_fd = lifeline.second.get(),
                               .own_session = true,
                               .orphan_signal = SIGCONT}));
  absl::Status result;
  {
    const std::jthread connection([&](const std::stop_token& stop) {
      result = ServeController(node, options.controller.ToString(), logs, stop);
      kill(getpid(), SIGTERM);  // Ends the wait below.
    });
    AwaitStopSignal();
  }
  return result;
}

}  // namespace rankherd
