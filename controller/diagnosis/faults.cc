#include "controller/diagnosis/faults.h"

#include <algorithm>
#include <csignal>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "common/actor_names.h"
#include "common/os/subprocess.h"
#include "common/status.h"
#include "common/text.h"

namespace rankherd {
namespace {

// The time to wait for more faults before a verdict. It is longer than an agent takes to notice a
// death, so that simultaneous deaths are merged into one error.
constexpr absl::Duration kMergeWindow = absl::Milliseconds(50);
constexpr absl::Duration kFaultAnswerTimeout = absl::Milliseconds(80);
// The time to wait for news of a death that may have caused a broken connection or a device error.
constexpr absl::Duration kCauseWindow = absl::Milliseconds(300);

// Returns a key that is equal for the same fault on different ranks. Digits are dropped, except for
// a crash, because the ranks' messages differ in device numbers, sizes and addresses.
std::string FaultSignature(const Fault& fault) {
  std::string signature = absl::StrCat(v1::Error::Kind_Name(fault.error.kind()), fault.predicate);
  if (fault.error.kind() != v1::Error::WORKER_CRASHED)
    std::erase_if(signature, absl::ascii_isdigit);
  return signature;
}

Fault FaultOfActor(ProcessId process, const v1::Error& error) {
  std::string_view predicate = error.summary();
  if (!error.culprits().empty()) absl::ConsumePrefix(&predicate, LabelOf(error.culprits(0)) + " ");
  return {.process = process, .error = error, .predicate = std::string(predicate)};
}

ProcessId HostOf(const JobRecord& job, const v1::ActorRef& actor, ProcessId otherwise) {
  for (const auto& [id, process] : job.processes) {
    if (process.rank == actor.rank() && std::ranges::count(process.roles, actor.role()) > 0)
      return id;
  }
  return otherwise;
}

Inquiry InquiryFor(const Fault& fault, const ProcessRecord& process) {
  if (fault.standing == Fault::Standing::kLostConnection)
    return {.delay = kCauseWindow, .probes = true};
  if (fault.error.kind() == v1::Error::DEVICE_ERROR) return {.delay = kCauseWindow};
  // The GPU may have run a collective that the ranks had not yet agreed on, so the fault may come
  // from a mismatch. To detect that, the inquest waits for all nodes to answer.
  const auto unchecked = [](const wire::Lane& lane) {
    return lane.on_stream() && lane.has_unagreed();
  };
  if (fault.standing != Fault::Standing::kKilled &&
      std::ranges::any_of(process.vitals.lanes(), unchecked)) {
    return {.delay = kMergeWindow};
  }
  return {.delay = kMergeWindow, .timeout = kFaultAnswerTimeout};
}

void BlameAs(Verdict& verdict, const ProcessRecord& process, const std::string& role) {
  verdict.BlameActing(process);
  verdict.error.mutable_culprits()->rbegin()->set_role(role);
}

void Blame(Verdict& verdict, const ProcessRecord& process, const Fault& fault) {
  if (fault.error.culprits().empty()) return verdict.BlameAll(process);
  BlameAs(verdict, process, fault.error.culprits(0).role());
}

}  // namespace

Fault ExitFault(const ProcessRecord& process, const wire::Exit& exit) {
  Fault fault = {
      .process = process.id, .error = MakeError(v1::Error::WORKER_CRASHED, ""), .predicate = ""};
  v1::Error& error = fault.error;
  if (!exit.launch_failure().empty()) {
    fault.predicate = "could not be started: " + exit.launch_failure();
    error.set_hint(
        "Check that node's installation and its agent's folders. A job's own programs must be at "
        "the same path on every node.");
    return fault;
  }
  fault.predicate = ExitStatus{.code = exit.code(), .signal = exit.signal()}.Describe();
  if (exit.signal() != 0) {
    AddEvidence(error, "signal", SignalName(exit.signal()));
  } else {
    AddEvidence(error, "exit_code", exit.code());
  }
  AddEvidence(error, "log_tail", exit.log_tail());

  if (exit.oom_killed()) {
    error.set_kind(v1::Error::OUT_OF_MEMORY);
    fault.predicate = absl::StrCat("was killed by the kernel for lack of memory, with ",
                                   Bytes(static_cast<double>(exit.held_bytes())), " held");
    AddEvidence(error, "held_bytes", static_cast<double>(exit.held_bytes()));
    AddEvidence(error, "peak_bytes", static_cast<double>(exit.peak_bytes()));
  } else if (exit.signal() == SIGKILL) {
    error.set_hint(
        "rankherd did not send that signal, and saw no out-of-memory kill in its control group. "
        "Look for another sender, such as a batch scheduler or an out-of-memory daemon.");
  }
  if (exit.signal() == SIGKILL || exit.signal() == SIGTERM) {
    fault.standing = Fault::Standing::kKilled;
  } else if (std::ranges::any_of(process.vitals.lanes(), IsBlockedOn)) {
    fault.standing = Fault::Standing::kInCollective;
  }
  return fault;
}

Fault ReportedFault(const JobRecord& job, const ProcessRecord& reporter,
                    const wire::Outcome& outcome) {
  const auto code = static_cast<absl::StatusCode>(outcome.code());
  v1::Error error = outcome.has_error() ? outcome.error()
                                        : MakeError(code == absl::StatusCode::kInvalidArgument
                                                        ? v1::Error::INVALID_JOB
                                                        : v1::Error::ACTOR_EXCEPTION,
                                                    outcome.message());
  ProcessId process = reporter.id;
  if (!error.culprits().empty()) {
    if (reporter.is_driver()) process = HostOf(job, error.culprits(0), reporter.id);
  } else if (error.kind() != v1::Error::INVALID_JOB && error.kind() != v1::Error::NETWORK_FAULT &&
             error.kind() != v1::Error::STORAGE_FAILED) {
    *error.add_culprits() = ActingActor(reporter);
    error.set_summary(absl::StrCat(LabelOf(error.culprits(0)), " failed: ", error.summary()));
  }
  Fault fault = FaultOfActor(process, error);
  // The peers of a dying process see a broken connection, often before the agent sees the death. So
  // a broken connection is the least likely root cause.
  if (code == absl::StatusCode::kUnavailable) {
    fault.standing = Fault::Standing::kLostConnection;
  } else if (fault.error.evidence().fields().contains("collective")) {
    fault.standing = Fault::Standing::kInCollective;
  }
  return fault;
}

Fault ReturnedFault(const ProcessRecord& worker, const v1::Error& error) {
  return FaultOfActor(worker.id, error);
}

const Fault* LeadingFault(const JobRecord& job) {
  const auto doubt = [](const Fault& fault) {
    return std::pair(fault.standing, fault.error.kind() == v1::Error::NETWORK_FAULT);
  };
  return job.faults.empty() ? nullptr : &*std::ranges::min_element(job.faults, {}, doubt);
}

Verdict JudgeFault(const JobRecord& job, const Fault& leading) {
  const ProcessRecord& first = job.processes.at(leading.process);
  Verdict verdict = {.error = leading.error, .inquiry = InquiryFor(leading, first)};
  const bool is_death = leading.error.summary().empty();
  if (!is_death && leading.error.culprits().empty()) return verdict;
  verdict.error.clear_culprits();
  // The process that saw a connection break is no more to blame than the process at the other end.
  if (leading.error.kind() == v1::Error::NETWORK_FAULT) return verdict;

  // A comparison among ranks may find several of them wrong, or fail to tell which one is.
  if (leading.error.kind() == v1::Error::SILENT_CORRUPTION && leading.error.culprits_size() > 1) {
    for (const v1::ActorRef& actor : leading.error.culprits())
      BlameAs(verdict, job.processes.at(HostOf(job, actor, leading.process)), actor.role());
    return verdict;
  }

  std::map<ProcessId, const Fault*> alike = {{leading.process, &leading}};
  std::vector<std::string> others;
  const std::string signature = FaultSignature(leading);
  for (const Fault& fault : job.faults) {
    if (FaultSignature(fault) == signature) {
      alike.emplace(fault.process, &fault);
    } else if (fault.standing != Fault::Standing::kLostConnection && others.size() < 8) {
      others.push_back(
          absl::StrCat(Names({&job.processes.at(fault.process)}), " ", fault.predicate));
    }
  }
  for (const auto& [id, fault] : job.returned_errors) {
    if (FaultSignature(fault) == signature) alike.emplace(id, &fault);
  }
  for (const auto& [id, fault] : alike) Blame(verdict, job.processes.at(id), *fault);
  if (is_death) {
    verdict.error.set_summary(absl::StrCat(Subject(verdict.culprits), " ", leading.predicate));
  } else if (alike.size() > 1) {
    const auto& culprits = verdict.error.culprits();
    verdict.error.set_summary(absl::StrCat(ListActorsAndNodes({culprits.begin(), culprits.end()}),
                                           ": each ", leading.predicate));
  }
  if (!others.empty()) AddEvidence(verdict.error, "other_faults", others);
  return verdict;
}

}  // namespace rankherd
