// `controller` and `agent`: their defaults, and the guard on what they listen to.
#include <unistd.h>

#include <array>

#include "agent/agent.h"
#include "cli/commands.h"
#include "common/file.h"
#include "common/process.h"
#include "common/status.h"
#include "controller/controller.h"

namespace rankherd {
namespace {

absl::Status CheckExposure(const std::string& host, bool insecure) {
  if (insecure || IsLoopback(host)) return absl::OkStatus();
  return Invalid(host,
                 " is not a loopback address, and traffic is not encrypted; on a network that you "
                 "trust, pass --insecure");
}

absl::StatusOr<Address> ListenAddress(const std::string& text, bool insecure) {
  RH_ASSIGN(Address address, Address::Parse(text));
  RH_TRY(CheckExposure(address.host, insecure));
  return address;
}

absl::StatusOr<fs::path> StateFolder(const std::string& given, const std::string& default_name) {
  if (!given.empty()) return given;
  if (const auto state = GetEnv("XDG_STATE_HOME"))
    return fs::path(*state) / "rankherd" / default_name;
  if (const auto home = GetEnv("HOME"))
    return fs::path(*home) / ".local/state/rankherd" / default_name;
  return Invalid("there is no home folder; pass --state");
}

std::string HostName() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace

absl::StatusOr<ExitCode> ControllerCommand(const ListenArguments& listen,
                                           const std::string& state) {
  HoldStopSignals();
  ControllerOptions options;
  RH_ASSIGN(options.listen, ListenAddress(listen.listen, listen.insecure));
  if (!listen.dashboard.empty()) {
    RH_ASSIGN(options.dashboard, ListenAddress(listen.dashboard, listen.insecure));
  }
  RH_ASSIGN(options.state, StateFolder(state, "controller"));
  RH_TRY(RunController(options));
  return ExitCode::kDone;
}

absl::StatusOr<ExitCode> AgentCommand(const std::string& controller, const AgentArguments& agent) {
  HoldStopSignals();
  AgentOptions options;
  RH_ASSIGN(options.controller, Address::Parse(controller));
  options.name = agent.name.empty() ? HostName() : agent.name;
  options.host = agent.address;
  if (options.host.empty()) {
    RH_ASSIGN(options.host, LocalHostToward(options.controller));
  }
  RH_TRY(CheckExposure(options.host, agent.insecure));
  options.slots = agent.slots;
  options.cpu_only = agent.cpu;
  options.share_gpus = agent.share_gpus;
  options.log_cap_bytes = int64_t{agent.log_cap_mib} << 20;
  options.controller_timeout = absl::Seconds(agent.controller_timeout_seconds);
  options.logs = agent.logs;
  if (options.logs.empty()) {
    RH_ASSIGN(const fs::path state, StateFolder(agent.state, "agent"));
    options.logs = state / "logs";
  }
  RH_TRY(RunAgent(options));
  return ExitCode::kDone;
}

}  // namespace rankherd
