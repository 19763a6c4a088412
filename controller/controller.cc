#include "controller/controller.h"

#include <fcntl.h>

#include <chrono>
#include <csignal>
#include <map>

#include "common/file.h"
#include "common/log.h"
#include "common/os/process.h"
#include "common/rpc/token.h"
#include "common/status.h"
#include "common/text.h"
#include "common/version.h"
#include "controller/http/http_server.h"
#include "controller/http/routes.h"
#include "controller/service.h"

namespace rankherd {
namespace {

// The number of connections that the gRPC server allows in addition to those of agents.
constexpr int kMaxClientConnections = 1000;
// The time that agents get to reconnect after a restart. They retry at least once a second.
constexpr absl::Duration kRestartGrace = absl::Seconds(5);
// The time that agents get to reconnect after the controller's machine has rebooted. A crashed
// machine closes no connections, and TCP's backoff can take this long to retransmit on one.
constexpr absl::Duration kRebootGrace = absl::Minutes(2);

// The state from which a controller starts, most of which is loaded from its database.
struct StartupState {
  std::optional<Store> store;
  ClusterState state;
  Restarted restart = {kRestartGrace};
  std::string view_salt = RandomSecret();
  // The facts about this controller, which are stored only once its ports are bound. No agent has
  // seen a controller that failed before that, so the next start must still find the facts of the
  // last controller that served.
  std::map<std::string, std::string> own_facts;
};

absl::Status LoadStartupState(const fs::path& database, StartupState& startup) {
  RH_ASSIGN(Store opened, Store::Open(database));
  const Store& store = startup.store.emplace(std::move(opened));
  RH_ASSIGN(const Records records, store.Load());
  absl::StatusOr<ClusterState> state = Restore(records);
  if (!state.ok()) return Prefixed(database.string(), state.status());
  startup.state = *std::move(state);

  RH_ASSIGN(const std::string salt, store.Fact("view_salt"));
  if (!salt.empty()) startup.view_salt = salt;
  RH_TRY(store.SetFact("view_salt", startup.view_salt));
  const std::string boot = ReadFile("/proc/sys/kernel/random/boot_id", 100).value_or("");
  RH_ASSIGN(const std::string last_boot, store.Fact("boot"));
  if (boot != last_boot) startup.restart.grace = kRebootGrace;
  startup.own_facts["boot"] = boot;
  return absl::OkStatus();
}

// Returns an error if jobs are running and the token has changed, unless `may_differ` is true. With
// a new token no agent could reconnect, and every running job would fail.
absl::Status CheckTokenIsTheSame(const Store& store, StartupState& startup,
                                 const std::string& token, bool may_differ) {
  const std::string mark = DeriveKey(token, "mark " + startup.view_salt).substr(0, 8);
  RH_ASSIGN(const std::string last_mark, store.Fact("token_mark"));
  if (!last_mark.empty() && last_mark != mark && !startup.state.job_of_process.empty() &&
      !may_differ) {
    return Invalid(
        "jobs in this --state were started with another token; set RANKHERD_TOKEN to that one, or "
        "pass --new-token, which ends them");
  }
  startup.own_facts["token_mark"] = mark;
  return absl::OkStatus();
}

// Applies ticks until a stop signal arrives. Jobs normally outlive the controller. But a SIGTERM
// may have gone to the jobs as well. The controller then keeps running while they save and stop,
// and briefly afterwards, so that clients learn how the jobs ended.
void TickUntilStopped(ControllerShell& shell) {
  const auto tick = [&] {
    shell.AdvanceClock();
    const int signal = AwaitStopSignal(kTickPeriod);
    return signal == SIGUSR1 ? 0 : signal;
  };
  int signal = 0;
  while (signal == 0) signal = tick();
  const auto [possible, under_way] = shell.CountWindDowns();
  if (signal != SIGTERM || possible + under_way == 0) return;
  const absl::Time deadline = absl::Now() + kWindDownTimeout;
  for (absl::Time last_seen = absl::Now();
       absl::Now() < std::min(last_seen + kWindDownReportWait, deadline) && tick() == 0;) {
    if (shell.CountWindDowns().under_way > 0) last_seen = absl::Now();
  }
}

absl::Status Serve(const ControllerOptions& options, const std::string& token,
                   StartupState& startup) {
  const size_t jobs = startup.state.jobs.size();
  ControllerShell shell(std::move(startup.state), startup.restart,
                        startup.store ? &*startup.store : nullptr);
  wire::ControllerFacts facts;
  facts.set_version(Version());
  facts.set_view_key(DeriveKey(token, startup.view_salt));

  const Routes routes(shell, token, facts.view_key(), options.read_settings);
  std::unique_ptr<HttpServer> http;
  if (options.dashboard) {
    RH_ASSIGN(http, HttpServer::Start(
                        *options.dashboard, options.dashboard_identity,
                        [&](const HttpRequest& request) { return routes.Answer(request); }));
    facts.set_dashboard_url(absl::StrCat(options.dashboard_identity ? "https://" : "http://",
                                         http->address().ToString()));
    RH_LOG(kInfo, "the dashboard is at ", facts.dashboard_url());
  }
  ControllerService service(shell, token, facts);
  RH_ASSIGN(const RpcServer rpc, StartRpcServer({options.listen, options.rpc_identity,
                                                 kMaxNodes + kMaxClientConnections},
                                                service));
  absl::Status status;
  for (const auto& [name, value] : startup.own_facts) status.Update(shell.SetFact(name, value));
  if (status.ok())
    status = ReplaceFile(options.state / kAddressFile, rpc.address.ToString() + "\n");
  if (status.ok()) {
    RH_LOG(kInfo, "controller listens on ", rpc.address.ToString());
    if (jobs > 0) RH_LOG(kInfo, "it remembers ", Count(static_cast<int64_t>(jobs), "job"));
    TickUntilStopped(shell);
    status = RemoveTree(options.state / kAddressFile);
  }
  shell.Stop();
  // Agents never close their streams, so the server shuts down without waiting for calls to end.
  rpc.server->Shutdown(std::chrono::system_clock::now());
  return status;
}

}  // namespace

absl::Status RunController(const ControllerOptions& options) {
  RaiseOpenFileLimit();
  RH_ASSIGN(const std::string token, LoadToken());
  RH_TRY(MakeFolders(options.state));
  RH_ASSIGN(const File lock, File::Open(options.state / "lock", O_WRONLY | O_CREAT));
  if (!lock.TryLock()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "another controller uses ", options.state.string(), "; stop it, or pass another --state"));
  }
  StartupState startup;
  const absl::Status loaded = options.forgetful
                                  ? absl::OkStatus()
                                  : LoadStartupState(options.state / "controller.db", startup);
  if (!loaded.ok()) {
    return absl::FailedPreconditionError(
        absl::StrCat(loaded.message(), "; to start with no jobs, pass another --state"));
  }
  if (startup.store) RH_TRY(CheckTokenIsTheSame(*startup.store, startup, token, options.new_token));
  return Serve(options, token, startup);
}

}  // namespace rankherd
