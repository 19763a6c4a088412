#include "runtime/agent_link.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <thread>

#include "common/actor_names.h"
#include "common/log.h"
#include "common/observer_clock.h"
#include "common/os/lineage.h"
#include "common/os/process.h"
#include "common/status.h"
#include "common/text.h"
#include "common/version.h"
#include "runtime/init.h"
#include "runtime/python_process.h"
#include "runtime/python_stack.h"
#include "runtime/stack.h"
#include "runtime/vitals.h"

namespace rankherd {
namespace {

std::atomic<AgentLink*> current_link = nullptr;
std::atomic<bool> asked_to_wind_down = false;
std::atomic<bool> being_reset = false;

// Checks that the agent speaks this program's protocol. The message fields that are used here must
// keep their meaning in every protocol version, so that a mismatch can be reported.
absl::Status CheckProtocol(const wire::Assignment& assignment, const SocketLink& socket) {
  if (assignment.protocol() == kProtocolVersion) return absl::OkStatus();
  absl::Status mismatch = Invalid(ProgramPath().string(), " was built against ", DescribeBuild(),
                                  ", and node ", assignment.node(), " runs ",
                                  DescribeBuild(assignment.version(), assignment.protocol()),
                                  "; build it against that version");
  wire::Report report;
  *report.mutable_fault() = ToOutcome(mismatch);
  socket.Send(report.SerializeAsString()).IgnoreError();
  return mismatch;
}

}  // namespace

AgentLink* AgentLink::OpenAs(Part part) {
  if (Current() == nullptr) {
    InitProcess();
    // Stdout goes to a log file, so it would be fully buffered. Make it line buffered, so that what
    // UCX or an actor prints reaches the log before a hang or a kill.
    setlinebuf(stdout);
    if (const absl::Status opened = Open(); !opened.ok()) {
      RH_LOG(kError, opened.message());
      return nullptr;
    }
  }
  AgentLink* const link = Current();
  if (part == Part::kEither || (part == Part::kDriver) == link->is_driver()) return link;
  link->ReportFault(
      link->is_driver()
          ? Invalid("driver: ", ProgramPath().string(), " calls RunWorker(), and not RunDriver()")
          : Invalid(ProgramPath().string(), " is only a driver, and gang '",
                    link->assignment().gang(),
                    "' needs a worker; name its `program`, or call RunProgram()"));
  return nullptr;
}

bool AgentLink::is_driver() const { return assignment_.gang() == kDriverRole; }

absl::Status AgentLink::Open() {
  if (!GetEnv("RANKHERD_JOB") || fcntl(kLinkFd, F_SETFD, FD_CLOEXEC) != 0) {
    return absl::FailedPreconditionError(
        "an agent starts this program; use `rankherd run` or `rankherd submit`");
  }
  SocketLink socket{Descriptor(kLinkFd)};
  RH_ASSIGN(const std::string first, socket.Receive());
  wire::Assignment assignment;
  if (!assignment.ParseFromString(first)) return absl::DataLossError("unreadable assignment");
  RH_TRY(CheckProtocol(assignment, socket));
  RH_ASSIGN(std::shared_ptr<VitalsPage> page, MapVitals(Descriptor(kSharedFd).get()));
  Vitals::Get().Attach(std::move(page));

  // Output goes to the agent through a pipe. If the agent dies, this process must survive SIGPIPE
  // to kill its descendants. An empty handler is used because children would inherit SIG_IGN.
  std::signal(SIGPIPE, [](int) {});
  if (assignment.winds_down()) {
    const auto wind_down = [](int) { asked_to_wind_down = true; };
    std::signal(SIGTERM, wind_down);
    for (const int signal : kWarningSignals) std::signal(signal, wind_down);
  }
  if (assignment.debuggable()) prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);

  current_link = new AgentLink(std::move(socket), std::move(assignment));
  std::thread(&AgentLink::FollowInstructions, Current()).detach();
  return absl::OkStatus();
}

AgentLink* AgentLink::Current() { return current_link; }

bool AgentLink::winding_down() { return asked_to_wind_down; }

bool AgentLink::interrupted() { return being_reset; }

std::optional<wire::MoveOffer> AgentLink::TakeMoveOffer() {
  const absl::MutexLock lock(mutex_);
  return std::exchange(move_offer_, std::nullopt);
}

AgentClient AgentLink::ClientOf(const wire::AgentAddress& agent, std::stop_token stop) const {
  return {agent, assignment_.token(),
          agent.node() == assignment_.node() ? absl::InfiniteDuration()
                                             : absl::Milliseconds(assignment_.patience_ms()),
          std::move(stop)};
}

wire::AgentAddress AgentLink::own_agent() const {
  wire::AgentAddress agent;
  agent.set_node(assignment_.node());
  agent.set_address(assignment_.agent_address());
  agent.set_certificate(assignment_.certificate());
  return agent;
}

void AgentLink::OnReset(std::function<void()> wake) {
  const absl::MutexLock lock(mutex_);
  wake_ = std::move(wake);
}

void AgentLink::Interrupt(int attempt) {
  RH_LOG(kInfo, "is reset, as its job recovers");
  {
    const absl::MutexLock lock(mutex_);  // Releasing this lock wakes a blocked Ask().
    being_reset = true;
    attempt_ = attempt;
  }
  if (const auto release = release_.load()) release();
  const absl::MutexLock lock(mutex_);
  if (wake_) wake_();
}

void AgentLink::FinishReset() {
  if (const auto renew = renew_.load()) renew();
  Vitals::Get().ForgetCalls();
  being_reset = false;
  wire::Report report;
  report.set_reset_for(attempt_);
  Send(report);
}

void AgentLink::Send(const wire::Report& report) {
  const std::string message = report.SerializeAsString();
  const absl::MutexLock lock(send_mutex_);
  link_.Send(message).IgnoreError();  // FollowInstructions() acts on a closed link.
}

absl::StatusOr<wire::Response> AgentLink::Ask(wire::Request request) {
  const std::optional<wire::Response>* answer = nullptr;
  {
    const absl::MutexLock lock(mutex_);
    request.set_id(next_id_++);
    answer = &answers_[request.id()];
  }
  wire::Report report;
  *report.mutable_request() = request;
  Vitals::Get().ChangeWaits([](Vitals::Waits& waits) { ++waits.for_controller; });
  Send(report);

  const auto answered = [answer] { return answer->has_value() || interrupted(); };
  const absl::MutexLock lock(mutex_, absl::Condition(&answered));
  Vitals::Get().ChangeWaits([](Vitals::Waits& waits) { --waits.for_controller; });
  wire::Response response = answer->value_or(wire::Response());
  answers_.erase(request.id());
  if (interrupted()) return absl::AbortedError("the job is recovering");
  RH_TRY(FromOutcome(response.outcome()));
  return response;
}

void AgentLink::ReportFault(const absl::Status& status) {
  if (interrupted()) return;
  RH_LOG(kError, "failed: ", status.message());
  wire::Report report;
  *report.mutable_fault() = ToOutcome(status);
  Send(report);
}

void AgentLink::Follow(wire::Instruction instruction) {
  if (instruction.has_stop()) {
    if (const auto release = release_.load()) release();
    _exit(0);
  }
  if (instruction.has_reset_for()) return Interrupt(instruction.reset_for());
  if (instruction.has_wind_down()) asked_to_wind_down = true;
  if (instruction.has_renew_lease() || instruction.has_wind_down()) return;
  if (instruction.has_send_stack()) {
    wire::Report report;
    report.set_stack(
        ValidUtf8(PythonProcess::StackOfAwaitedChild() + PythonStacks() + MainThreadStack()));
    Send(report);
    return;
  }
  const absl::MutexLock lock(mutex_);
  if (instruction.has_move()) {
    move_offer_ = instruction.move();
  } else if (const auto slot = answers_.find(instruction.response().id()); slot != answers_.end()) {
    slot->second = std::move(*instruction.mutable_response());
  }
}

void AgentLink::FollowInstructions() {
  bool told = false;
  const auto tell_of_wind_down = [&] {
    if (!asked_to_wind_down || std::exchange(told, true)) return;
    wire::Report report;
    report.set_wind_down(true);
    Send(report);
  };
  while (true) {
    // The process exits if its lease expires. An agent that is stopped or hung could not otherwise
    // end a job that has lost its controller.
    ObserverClock clock(absl::Now());
    const absl::Time expiry = clock.now() + absl::Milliseconds(assignment_.lease_ms());
    const absl::StatusOr<std::string> message = link_.Receive([&] {
      tell_of_wind_down();
      clock.Advance(absl::Now());
      return clock.now() < expiry ? absl::OkStatus()
                                  : absl::DeadlineExceededError("the agent is silent");
    });
    wire::Instruction instruction;
    if (!message.ok() || !instruction.ParseFromString(*message)) break;
    Follow(std::move(instruction));
    tell_of_wind_down();
  }
  // After a crash, the agent closes the link. Do not exit then, because the kernel may still be
  // writing a core dump.
  while (Vitals::page().fatal_signal != 0) pause();
  KillLineage(getpid(), OwnLineage());
  _exit(1);
}

}  // namespace rankherd
