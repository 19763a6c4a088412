// This file implements `rankherd controller` and `rankherd agent`. It fills in their defaults, and
// keeps the controller on loopback unless TLS or --insecure is given.
#include <unistd.h>

#include <array>

#include "absl/strings/str_split.h"
#include "agent/agent.h"
#include "cli/commands.h"
#include "common/file.h"
#include "common/os/process.h"
#include "common/status.h"
#include "common/text.h"
#include "controller/controller.h"
#include "job/job_secrets.h"

namespace rankherd {
namespace {

absl::StatusOr<Address> ListenAddress(const std::string& text, bool may_leave_loopback) {
  RH_ASSIGN(Address address, Address::Parse(text));
  RH_TRY(CheckExposure(address.host, may_leave_loopback));
  return address;
}

absl::StatusOr<std::map<std::string, std::string>> ParseLabels(
    const std::vector<std::string>& texts) {
  std::map<std::string, std::string> labels;
  for (const std::string& text : texts) {
    const std::pair<std::string, std::string> label = absl::StrSplit(text, absl::MaxSplits('=', 1));
    if (!IsPlainName(label.first) || !IsPlainName(label.second) || !labels.insert(label).second) {
      return Invalid(
          "--label ", text,
          ": write NAME=VALUE, with letters, digits, '.', '_' and '-', and each name once");
    }
  }
  return labels;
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

absl::StatusOr<std::optional<TlsIdentity>> ListenArguments::LoadIdentity() const {
  if (tls_certificate.empty() != tls_key.empty())
    return Invalid("--tls-cert and --tls-key go together");
  if (tls_certificate.empty()) return std::nullopt;
  return LoadTlsIdentity(tls_certificate, tls_key);
}

absl::StatusOr<ExitCode> ControllerCommand(const ListenArguments& listen,
                                           const ControllerArguments& controller) {
  BlockStopSignals();
  ControllerOptions options;
  options.read_settings = SettingsToShow;
  options.forgetful = controller.local;
  options.new_token = controller.new_token;
  RH_ASSIGN(options.dashboard_identity, listen.LoadIdentity());
  if (!controller.local) options.rpc_identity = options.dashboard_identity;
  RH_ASSIGN(options.listen, ListenAddress(listen.listen, listen.insecure || options.rpc_identity));
  if (!listen.dashboard.empty()) {
    RH_ASSIGN(options.dashboard,
              ListenAddress(listen.dashboard, listen.insecure || options.dashboard_identity));
  }
  RH_ASSIGN(options.state, StateFolder(controller.state, "controller"));
  RH_TRY(RunController(options));
  return ExitCode::kDone;
}

absl::StatusOr<ExitCode> AgentCommand(const Endpoint& endpoint, const AgentArguments& agent) {
  BlockStopSignals();
  AgentOptions options;
  RH_ASSIGN(options.controller, Address::Parse(endpoint.address));
  RH_ASSIGN(options.trust, TrustOf(endpoint));
  RH_ASSIGN(options.labels, ParseLabels(agent.labels));
  options.name = agent.name.empty() ? HostName() : agent.name;
  options.host = agent.address;
  options.insecure = agent.insecure;
  options.slots = agent.slots;
  options.cpu_only = agent.cpu;
  options.local = agent.local;
  options.share_gpus = agent.share_gpus;
  options.log_cap_bytes = int64_t{agent.log_cap_mib} << 20;
  options.log_total_bytes = int64_t{agent.log_total_mib} << 20;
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
