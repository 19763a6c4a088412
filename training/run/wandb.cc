#include "training/run/wandb.h"

#include "common/status.h"
#include "common/text.h"
#include "common/variables.h"
#include "job/schema/free_form.h"
#include "rankherd/progress.h"

namespace rankherd {
namespace {

// This timeout is longer than that of wandb.init, so that the user sees wandb's own error message.
constexpr absl::Duration kTimeToConnect = absl::Minutes(2);
// The timeout for logging is short, because wandb only puts the metrics in a queue.
constexpr absl::Duration kTimeToLog = absl::Seconds(20);

nlohmann::json InitArguments(const v1::JobSpec& spec) {
  return nlohmann::json::parse(JsonWithSecrets(FreeFormJson(spec.log(), "wandb")));
}

// Returns the job's settings for the Weights & Biases config. It leaves out `env`, and the `*_json`
// fields that duplicate each free-form map.
nlohmann::json ConfigOf(v1::JobSpec spec) {
  spec.clear_env();
  spec.clear_arguments_json();
  spec.mutable_data()->clear_chat_template_kwargs_json();
  spec.mutable_log()->clear_wandb_json();
  for (v1::JobSpec::Reward& term : *spec.mutable_reward()) term.clear_kwargs_json();
  return nlohmann::json::parse(ToJson(spec));
}

}  // namespace

absl::StatusOr<WandbRun> WandbRun::Prepare(const v1::JobSpec& spec) {
  RH_ASSIGN(PythonProcess host, PythonProcess::StartHost("wandb_host.py", spec.interpreter()));
  WandbRun run(std::move(host));
  RH_TRY(run.Ask("check", {{"settings", InitArguments(spec)}}, kTimeToConnect));
  return run;
}

absl::Status WandbRun::Start(const v1::JobSpec& spec, const RunFolder& folder) {
  nlohmann::json defaults = {{"project", "rankherd"},
                             {"name", spec.name()},
                             {"dir", folder.path().string()},
                             {"config", ConfigOf(spec)}};
  if (const auto id = ReadFile(folder.wandb_id_file(), 4096); id.ok()) defaults["id"] = *id;
  RH_ASSIGN(
      const nlohmann::json id,
      Ask("start", {{"settings", InitArguments(spec)}, {"defaults", defaults}}, kTimeToConnect));
  return ReplaceFile(folder.wandb_id_file(), id.get<std::string>());
}

absl::Status WandbRun::Log(const Metrics& metrics) {
  return Ask("log", {{"metrics", metrics}}, kTimeToLog).status();
}

absl::Status WandbRun::LogTable(std::string_view name, int step, std::span<const Metrics> samples) {
  const nlohmann::json rows(std::vector<nlohmann::json>(samples.begin(), samples.end()));
  return Ask("log_table", {{"name", name}, {"step", step}, {"samples", rows}}, kTimeToLog).status();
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
