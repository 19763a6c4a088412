#include "controller/controller.h"

#include <fcntl.h>

#include <chrono>

#include "common/file.h"
#include "common/log.h"
#include "common/process.h"
#include "common/status.h"
#include "common/token.h"
#include "controller/http_api.h"
#include "controller/service.h"

namespace rankherd {

absl::Status RunController(const ControllerOptions& options) {
  RH_ASSIGN(const std::string token, LoadToken());
  RH_TRY(MakeFolders(options.state));
  RH_ASSIGN(const File lock, File::Open(options.state / "lock", O_WRONLY | O_CREAT));
  if (!lock.TryLock()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "another controller uses ", options.state.string(), "; stop it, or pass another --state"));
  }

  ControllerShell shell;
  std::unique_ptr<HttpApi> http;
  if (options.dashboard) {
    RH_ASSIGN(http, HttpApi::Start(*options.dashboard, shell, token));
    Log("status is at http://", http->address().ToString(), "/api/status");
  }
  ControllerService service(shell, token);
  RH_ASSIGN(const RpcServer rpc, StartRpcServer(options.listen, service));
  absl::Status status = ReplaceFile(options.state / kAddressFile, rpc.address.ToString() + "\n");
  if (status.ok()) {
    Log("controller listens on ", rpc.address.ToString());
    while (!AwaitStopSignal(kTickPeriod)) shell.AdvanceClock();
    status = RemoveTree(options.state / kAddressFile);
  }
  // Agents' streams never end by themselves, so nothing is waited for.
  rpc.server->Shutdown(std::chrono::system_clock::now());
  return status;
}

}  // namespace rankherd
