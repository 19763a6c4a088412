#include "controller/diagnosis.h"

#include <algorithm>
#include <csignal>

#include "common/status.h"
#include "common/subprocess.h"
#include "controller/views.h"
#include "google/protobuf/util/time_util.h"

namespace rankherd {
namespace {

std::string LabelOf(const v1::ActorRef& actor) {
  return absl::StrCat(actor.role(), "/", actor.rank());
}

// A process dies with all of its actors.
void BlameProcess(v1::Error& error, const ProcessRecord& process) {
  for (v1::ActorRef& actor : ActorsOf(process)) *error.add_culprits() = std::move(actor);
}

std::string DefaultHint(const v1::Error& error, const std::string& job) {
  if (error.kind() == v1::Error::OUT_OF_MEMORY) {
    return "Lower the job's memory use; docs/errors.md lists the keys that do.";
  }
  if (error.culprits().empty()) return "";
  return absl::StrCat("Read its log: `rankherd logs ", job, " --actor ", LabelOf(error.culprits(0)),
                      "`, or after `run`, logs/ in the run folder.");
}

}  // namespace

v1::Error DiagnoseExit(const ProcessRecord& process, const wire::Exit& exit) {
  const std::string who =
      absl::StrCat(LabelOf(ActorsOf(process).front()), " on ", process.seat.node);
  v1::Error error;
  if (!exit.launch_failure().empty()) {
    error = MakeError(v1::Error::WORKER_CRASHED,
                      absl::StrCat(who, " could not be started: ", exit.launch_failure()),
                      "Check that node's installation, and its agent's folders.");
  } else {
    const ExitStatus status = {.code = exit.code(), .signal = exit.signal()};
    error = MakeError(v1::Error::WORKER_CRASHED,
                      absl::StrCat(who, " (pid ", process.pid, ") ", status.Describe()));
    if (exit.signal() != 0) {
      AddEvidence(error, "signal", SignalName(exit.signal()));
    } else {
      AddEvidence(error, "exit_code", exit.code());
    }
    AddEvidence(error, "log_tail", exit.log_tail());
  }
  if (exit.signal() == SIGKILL) {
    error.set_hint(
        "rankherd did not send that signal. Look for an out-of-memory kill in the node's kernel "
        "log "
        "(dmesg), or for another sender.");
  }
  BlameProcess(error, process);
  return error;
}

v1::Error DiagnoseFault(const ProcessRecord& reporter, const wire::Outcome& fault) {
  if (fault.error().kind() != v1::Error::KIND_UNSPECIFIED &&
      fault.error().kind() != v1::Error::ACTOR_EXCEPTION) {
    return fault.error();
  }
  if (!fault.has_error() && absl::IsInvalidArgument(FromOutcome(fault))) {
    return MakeError(v1::Error::INVALID_JOB, fault.message());
  }
  v1::Error error =
      fault.has_error() ? fault.error() : MakeError(v1::Error::ACTOR_EXCEPTION, fault.message());
  if (error.culprits().empty()) {
    BlameProcess(error, reporter);
    error.set_summary(absl::StrCat(LabelOf(error.culprits(0)), " failed: ", error.summary()));
  }
  return error;
}

bool MayBeConsequence(const wire::Outcome& fault) {
  return fault.code() == static_cast<int>(absl::StatusCode::kUnavailable);
}

v1::Error DiagnoseNodeLoss(const JobRecord& job, const std::string& node) {
  v1::Error error =
      MakeError(v1::Error::NODE_LOST, absl::StrCat("the agent of node ", node, " has disconnected"),
                "Check that machine, its network, and its agent's output.");
  AddEvidence(error, "node", node);
  for (const auto& [id, process] : job.processes) {
    if (process.seat.node == node) BlameProcess(error, process);
  }
  return error;
}

v1::Error CompleteError(v1::Error error, const JobRecord& job, absl::Time now) {
  *error.mutable_time() =
      google::protobuf::util::TimeUtil::MillisecondsToTimestamp(absl::ToUnixMillis(now));
  error.set_step(job.phase.step());
  error.set_phase(job.phase.name());

  std::map<std::string, v1::ActorRef*> culprits;
  for (v1::ActorRef& culprit : *error.mutable_culprits()) culprits[LabelOf(culprit)] = &culprit;
  for (const auto& [id, process] : job.processes) {
    for (v1::ActorRef& actor : ActorsOf(process)) {
      const auto culprit = culprits.find(LabelOf(actor));
      *(culprit == culprits.end() ? error.add_affected() : culprit->second) = std::move(actor);
    }
  }
  if (error.hint().empty()) error.set_hint(DefaultHint(error, job.id));
  return error;
}

}  // namespace rankherd
