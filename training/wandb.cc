#include "training/wandb.h"

#include "common/status.h"
#include "common/text.h"
#include "rankherd/progress.h"

namespace rankherd {
namespace {

// Longer than wandb.init waits for its server, so that its own message comes first.
constexpr absl::Duration kTimeToConnect = absl::Minutes(2);
// Logging only fills a queue.
constexpr absl::Duration kTimeToLog = absl::Seconds(20);

nlohmann::json AsJson(const google::protobuf::Message& message) {
  return nlohmann::json::parse(ToJson(message));
}

}  // namespace

absl::StatusOr<WandbRun> WandbRun::Prepare(const v1::JobSpec& spec) {
  RH_ASSIGN(PythonProcess host, PythonProcess::StartHost("wandb_host.py", spec.interpreter()));
  WandbRun run(std::move(host));
  RH_TRY(run.Ask("check", {{"settings", AsJson(spec.log().wandb())}}, kTimeToConnect));
  return run;
}

absl::Status WandbRun::Start(const v1::JobSpec& spec, const RunFolder& folder) {
  nlohmann::json defaults = {{"project", "rankherd"},
                             {"name", spec.name()},
                             {"dir", folder.path().string()},
                             {"config", AsJson(spec)}};
  defaults["config"].erase("env");
  if (const auto id = ReadFile(folder.wandb_id_file(), 4096); id.ok()) defaults["id"] = *id;
  RH_ASSIGN(const nlohmann::json id,
            Ask("start", {{"settings", AsJson(spec.log().wandb())}, {"defaults", defaults}},
                kTimeToConnect));
  return ReplaceFile(folder.wandb_id_file(), id.get<std::string>());
}

absl::Status WandbRun::Log(const Metrics& metrics) {
  return Ask("log", {{"metrics", metrics}}, kTimeToLog).status();
}

absl::Status WandbRun::Finish() {
  return Ask("finish", nlohmann::json::object(), kTimeToConnect).status();
}

absl::StatusOr<nlohmann::json> WandbRun::Ask(std::string_view operation, nlohmann::json arguments,
                                             absl::Duration timeout) {
  const DeclaredWait wait(2 * timeout, "waiting for Weights & Biases");
  absl::StatusOr<nlohmann::json> result = host_.Call(operation, std::move(arguments), timeout);
  return result.ok() ? result : Invalid("log.wandb: ", result.status().message());
}

}  // namespace rankherd
