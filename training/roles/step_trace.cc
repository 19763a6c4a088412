#include "training/roles/step_trace.h"

#include "common/status.h"
#include "job/gangs.h"
#include "rankherd/progress.h"
#include "runtime/trace.h"

namespace rankherd {
namespace {

using Traces = Future<std::vector<wire::Trace>>;

// Turns tracing on or off in every gang, and returns each gang's name with its pending replies.
std::vector<std::pair<std::string_view, Traces>> SetTracingInGangs(const TracedActors& traced,
                                                                   bool record) {
  wire::TraceRequest request;
  request.set_record(record);
  std::vector<std::pair<std::string_view, Traces>> gangs;
  const auto add = [&]<class Role>(std::string_view role, const ActorGroup<Role>& actors) {
    gangs.emplace_back(role, actors.Broadcast(Role::kTrace, request));
  };
  const ModelActors& models = traced.models;
  if (IsColocated(traced.spec)) {
    add("policy", models.policy().ranks);
  } else {
    for (const TrainedActors& model : models.trained) add(model.role.name, model.ranks);
    for (const FrozenActors& model : models.frozen) add(model.role.name, model.ranks);
    if (models.rollout) add("rollout", *models.rollout);
  }
  if (traced.reward) add("reward", *traced.reward);
  return gangs;
}

void AddProcess(nlohmann::json& events, int id, const std::string& name, const wire::Trace& trace) {
  events.push_back(
      {{"ph", "M"}, {"name", "process_name"}, {"pid", id}, {"args", {{"name", name}}}});
  for (const wire::Trace::Span& span : trace.spans()) {
    events.push_back({{"ph", "X"},
                      {"name", span.name()},
                      {"pid", id},
                      {"tid", span.thread()},
                      {"ts", span.start_micros()},
                      {"dur", span.micros()}});
  }
}

}  // namespace

// BeginTrace does not wait for the actors' replies. A rollout that is generating would reply late,
// and waiting for it would change the timing that is being traced.
void BeginTrace(const TracedActors& traced) {
  SetTracingInGangs(traced, /*record=*/true);
  SwitchTrace(/*record=*/true);
}

absl::Status EndTrace(Job& job, const TracedActors& traced, const fs::path& file) {
  nlohmann::json events = nlohmann::json::array();
  int processes = 1;
  AddProcess(events, processes, "driver", SwitchTrace(/*record=*/false));
  for (const auto& [gang, call] : SetTracingInGangs(traced, /*record=*/false)) {
    RH_ASSIGN(const std::vector<wire::Trace> ranks, call.Get());
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      AddProcess(events, ++processes, absl::StrCat(gang, "/", rank), ranks[rank]);
      ReportProgress();
    }
  }
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "writing " + file.string());
  const absl::Status written =
      ReplaceFile(file, nlohmann::json{{"traceEvents", std::move(events)}}.dump());
  job.Say(written.ok() ? absl::StrCat("the trace is in ", file.string())
                       : absl::StrCat("warning: ", written.message()));
  return absl::OkStatus();
}

}  // namespace rankherd
