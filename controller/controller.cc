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
#include "common/version.h"
#include "controller/http/http_server.h"
#include "controller/http/routes.h"
#include "controller/service.h"

namespace rankherd {
namespace {

// Beyond those of its agents.
constexpr int kMaxClientConnections = 1000;
// For agents to find a controller that has started again. They pause at most 1 s between tries.
constexpr absl::Duration kRestartGrace = absl::Seconds(5);
// A machine that went down closed no connection, and TCP may take this long to try one again.
constexpr absl::Duration kRebootGrace = absl::Minutes(2);

// What a controller starts from.
struct Legacy {
  std::optional<Store> store;
  ClusterState state;
  Restarted restart = {kRestartGrace};
  std::string view_salt = RandomSecret();
  // Stored only once the ports are bound. No agent has met a controller that failed before that,
  // so the next one must find the facts of the last that served.
  std::map<std::string, std::string> own_facts;
};

absl::Status Inherit(const fs::path& database, Legacy& legacy) {
  RH_ASSIGN(Store opened, Store::Open(database));
  const Store& store = legacy.store.emplace(std::move(opened));
  RH_ASSIGN(const Records records, store.Load());
  absl::StatusOr<ClusterState> state = Restore(records);
  if (!state.ok()) return Prefixed(database.string(), state.status());
  legacy.state = *std::move(state);

  RH_ASSIGN(const std::string salt, store.Fact("view_salt"));
  if (!salt.empty()) legacy.view_salt = salt;
  RH_TRY(store.SetFact("view_salt", legacy.view_salt));
  const std::string boot = ReadFile("/proc/sys/kernel/random/boot_id", 100).value_or("");
  RH_ASSIGN(const std::string last_boot, store.Fact("boot"));
  if (boot != last_boot) legacy.restart.grace = kRebootGrace;
  legacy.own_facts["boot"] = boot;
  return absl::OkStatus();
}

// With another token, no agent would be let back in, and every running job would fail.
absl::Status CheckTokenIsTheSame(const Store& store, Legacy& legacy, const std::string& token,
                                 bool may_differ) {
  const std::string mark = DeriveKey(token, "mark " + legacy.view_salt).substr(0, 8);
  RH_ASSIGN(const std::string last_mark, store.Fact("token_mark"));
  if (!last_mark.empty() && last_mark != mark && !legacy.state.job_of_process.empty() &&
      !may_differ) {
    return Invalid(
        "jobs in this --state were started with another token; set RANKHERD_TOKEN to that one, or "
        "pass --new-token, which ends them");
  }
  legacy.own_facts["token_mark"] = mark;
  return absl::OkStatus();
}

// Jobs outlast a controller. But where they got SIGTERM with it, it sees them out, and gives their
// followers the time to hear how they ended.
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
  const absl::Time deadline = absl::Now() + kWindDownPatience;
  for (absl::Time last_seen = absl::Now();
       absl::Now() < std::min(last_seen + kWindDownNews, deadline) && tick() == 0;) {
    if (shell.CountWindDowns().under_way > 0) last_seen = absl::Now();
  }
}

absl::Status Serve(const ControllerOptions& options, const std::string& token, Legacy& legacy) {
  const size_t jobs = legacy.state.jobs.size();
  ControllerShell shell(std::move(legacy.state), legacy.restart,
                        legacy.store ? &*legacy.store : nullptr);
  wire::ControllerFacts facts;
  facts.set_version(Version());
  facts.set_view_key(DeriveKey(token, legacy.view_salt));

  const Routes routes(shell, token, facts.view_key());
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
  for (const auto& [name, value] : legacy.own_facts) status.Update(shell.SetFact(name, value));
  if (status.ok())
    status = ReplaceFile(options.state / kAddressFile, rpc.address.ToString() + "\n");
  if (status.ok()) {
    RH_LOG(kInfo, "controller listens on ", rpc.address.ToString());
    if (jobs > 0) RH_LOG(kInfo, "it remembers ", Count(static_cast<int64_t>(jobs), "job"));
    TickUntilStopped(shell);
    status = RemoveTree(options.state / kAddressFile);
  }
  shell.Stop();
  // Agents' streams never end by themselves, so nothing is waited for.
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
  Legacy legacy;
  const absl::Status inherited =
      options.forgetful ? absl::OkStatus() : Inherit(options.state / "controller.db", legacy);
  if (!inherited.ok()) {
    return absl::FailedPreconditionError(
        absl::StrCat(inherited.message(), "; to start with no jobs, pass another --state"));
  }
  if (legacy.store) RH_TRY(CheckTokenIsTheSame(*legacy.store, legacy, token, options.new_token));
  return Serve(options, token, legacy);
}

}  // namespace rankherd
