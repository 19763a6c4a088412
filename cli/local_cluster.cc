#include "cli/local_cluster.h"

#include <fcntl.h>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "agent/gpus.h"
#include "cli/controller_client.h"
#include "common/file.h"
#include "common/os/process.h"
#include "common/status.h"
#include "controller/controller.h"

namespace rankherd {
namespace {

// Starts `rankherd NAME FLAGS...` with its output in `folder`, and waits until `ready` returns
// true.
absl::StatusOr<std::unique_ptr<Subprocess>> StartService(const std::string& name,
                                                         const fs::path& folder,
                                                         std::vector<std::string> flags,
                                                         absl::FunctionRef<bool()> ready) {
  RH_ASSIGN(const File log, File::Open(folder / (name + ".log"), O_WRONLY | O_CREAT | O_APPEND));
  flags.insert(flags.begin(), {(ProgramFolder() / "rankherd").string(), name});
  // The child gets its own session, so that Ctrl-C reaches only this process, which then stops the
  // children in order.
  RH_ASSIGN(
      auto child,
      Subprocess::Start(
          {.argv = flags,
           // The user's TLS settings are meant for a real cluster, and not for this local one.
           .env = {{"RANKHERD_TLS_CA", ""}, {"RANKHERD_TLS_CERT", ""}, {"RANKHERD_TLS_KEY", ""}},
           .output_fd = log.fd(),
           .own_session = true,
           .orphan_signal = SIGINT}));
  for (const absl::Time deadline = absl::Now() + absl::Minutes(1); !ready();
       absl::SleepFor(absl::Milliseconds(5))) {
    if (absl::Now() > deadline) {
      return absl::DeadlineExceededError(
          absl::StrCat("the ", name, " did not start; see ", log.path().string()));
    }
    if (!child->HasExited()) continue;
    const std::string output(
        absl::StripAsciiWhitespace(ReadFile(log.path(), 64 << 20).value_or("")));
    const std::string last_line = output.substr(output.rfind('\n') + 1);
    return absl::Status(
        child->Wait().code == 2 ? absl::StatusCode::kInvalidArgument
                                : absl::StatusCode::kUnavailable,
        absl::StrCat("the ", name, " did not start: ", absl::StripPrefix(last_line, "rankherd: ")));
  }
  return child;
}

void StopService(Subprocess* service) {
  if (service == nullptr) return;
  service->Signal(SIGINT);
  service->Signal(SIGCONT);
  const absl::Time deadline = absl::Now() + absl::Seconds(10);
  while (!service->HasExited() && absl::Now() < deadline) absl::SleepFor(absl::Milliseconds(5));
}

std::vector<std::string> Joined(std::vector<std::string> first,
                                const std::vector<std::string>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace

absl::StatusOr<LocalCluster::Options> AgentOptionsFor(const v1::JobSpec& spec, int slots,
                                                      bool share_gpus) {
  if (spec.device() == "cuda" && CountGpus() == 0) {
    return Invalid("device is cuda, and ", RANKHERD_WITH_CUDA != 0
                                               ? "no GPU is visible here"
                                               : "this is the CPU flavour; see RANKHERD_FLAVOUR");
  }
  LocalCluster::Options options;
  options.agent_flags = {"--slots", absl::StrCat(slots)};
  if (spec.device() == "cpu") options.agent_flags.emplace_back("--cpu");
  // This machine is the only node, so its agent gets every label that the job asks for.
  for (const auto& [name, value] : spec.scheduling().labels().fields())
    options.agent_flags.push_back(absl::StrCat("--label=", name, "=", value.string_value()));
  if (share_gpus) options.agent_flags.emplace_back("--share-gpus");
  return options;
}

absl::StatusOr<std::unique_ptr<LocalCluster>> LocalCluster::Start(const Options& options) {
  const fs::path state = options.folder / "controller";
  RH_TRY(MakeFolders(state));
  RH_TRY(RemoveTree(state / kAddressFile));
  std::unique_ptr<LocalCluster> cluster(new LocalCluster);
  RH_ASSIGN(cluster->controller_,
            StartService("controller", options.folder,
                         Joined({"--local", "--state", state}, options.controller_flags),
                         [&] { return Exists(state / kAddressFile); }));

  RH_ASSIGN(const std::string bound, ReadFile(state / kAddressFile, 4096));
  RH_ASSIGN(Address address, Address::Parse(absl::StripAsciiWhitespace(bound)));
  if (address.IsWildcard()) address.host = kLoopbackHost;
  cluster->address_ = address.ToString();

  RH_ASSIGN(const ControllerClient client, ControllerClient::For({cluster->address_}));
  const std::vector<std::string> flags = {
      "--local",     "--controller", cluster->address_,          "--name",
      "local",       "--address",    std::string(kLoopbackHost), "--logs",
      options.folder};
  RH_ASSIGN(cluster->agent_,
            StartService("agent", options.folder, Joined(flags, options.agent_flags), [&] {
              const auto status = client.Status("");
              return status.ok() && !status->nodes().empty();
            }));
  return cluster;
}

bool LocalCluster::ContinueStoppedAgent() {
  // The agent must be seen stopped on this many consecutive polls. If someone is suspending all
  // processes, this one is suspended too within that time, and the agent is left alone.
  constexpr int kPolls = 10;
  stopped_polls_ = agent_->IsStopped() ? stopped_polls_ + 1 : 0;
  if (stopped_polls_ != kPolls) return false;
  agent_->Signal(SIGCONT);
  return true;
}

void LocalCluster::SaveWithoutController(absl::FunctionRef<bool()> pause) {
  controller_.reset();
  agent_->Signal(SIGTERM);
  agent_->Signal(SIGCONT);
  const absl::Time deadline = absl::Now() + kWindDownTimeout;
  while (!agent_->HasExited() && absl::Now() < deadline && pause()) {
  }
}

LocalCluster::~LocalCluster() {
  StopService(agent_.get());
  StopService(controller_.get());
}

}  // namespace rankherd
