#include "agent/supervised_process.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "absl/time/clock.h"
#include "common/actor_names.h"
#include "common/os/process.h"
#include "common/rpc/token.h"
#include "common/status.h"
#include "common/text.h"
#include "common/version.h"

namespace rankherd {
namespace {

// The agent polls for a child's death at this interval. The kernel notifies a parent only after it
// has freed the child's memory, which can take a long time.
constexpr absl::Duration kDeathPollPeriod = absl::Milliseconds(40);
// The time that a process gets to abort its communicators and exit before it is sent SIGKILL.
constexpr absl::Duration kStopGrace = absl::Seconds(2);
constexpr int kPipeBytes = 1 << 20;

// Creates a pipe, and returns its non-blocking read end and its write end, in that order.
absl::StatusOr<std::pair<Descriptor, Descriptor>> OutputPipe() {
  std::array<int, 2> fds{};
  if (pipe2(fds.data(), O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, "cannot create a pipe");
  fcntl(fds[0], F_SETFL, O_NONBLOCK);
  // A large buffer keeps the process from blocking on its output while the agent is delayed.
  fcntl(fds[0], F_SETPIPE_SZ, kPipeBytes);
  return std::pair(Descriptor(fds[0]), Descriptor(fds[1]));
}

Redactor RedactorFor(const Node& node, const wire::Launch& launch) {
  std::map<std::string, std::string> secrets = InheritedSecrets();
  secrets["RANKHERD_TOKEN"] = node.token;
  for (const std::string& name : launch.secret_names()) secrets[name] = launch.env().at(name);
  return Redactor(secrets);
}

// Returns whether the report is text for people to read, from which secrets must be redacted. Other
// reports hold names and addresses that the controller acts on, so they must not be altered.
bool IsHumanReadable(const wire::Report& report) {
  return report.has_note() || report.has_fault() || report.has_returned() || report.has_stack() ||
         report.has_recovered() || report.has_waiting_for();
}

}  // namespace

absl::StatusOr<std::unique_ptr<SupervisedProcess>> SupervisedProcess::Start(
    const Node& node, const std::string& host, const wire::Launch& launch, LogStore& logs,
    Uplink& uplink, SaveRoster& roster, std::function<void()> after_reaping) {
  wire::Assignment assignment = launch.assignment();
  assignment.set_node(node.name);
  assignment.set_host(host);
  // Under `rankherd run`, logs are inside the run folder, so the scratch folder goes to TMPDIR
  // instead. A reward's scratch folder holds symbolic links to the files next to the reward's
  // source, and those would mislead any tool that walks the run folder.
  assignment.set_scratch_folder(node.local
                                    ? absl::StrCat(GetEnv("TMPDIR").value_or("/tmp"), "/rankherd-",
                                                   RandomSecret().substr(0, 16))
                                    : logs.ScratchFolder(assignment).string());
  if (node.identity) {
    assignment.set_certificate(node.identity->certificate);
    assignment.set_private_key(node.identity->private_key);
  }
  assignment.set_protocol(kProtocolVersion);
  assignment.set_version(FullVersion());
  assignment.set_installation(ProgramFolder().parent_path().string());
  assignment.set_token(node.token);
  assignment.set_lease_ms(absl::ToInt64Milliseconds(node.lease));
  assignment.set_device(DeviceFor(node, launch));

  RH_ASSIGN(LogStore::Writer log, logs.Open(assignment));
  RH_ASSIGN(auto output, OutputPipe());
  RH_ASSIGN(auto link, SocketLink::Pair());
  RH_ASSIGN(const Descriptor vitals, NewVitalsFile());
  RH_ASSIGN(auto page, MapVitals(vitals.get()));
  std::optional<ScopedNumaBinding> near_its_gpu(std::in_place, node, launch);
  // If the agent dies, the child sees its link close, and kills its descendants and itself. The
  // parent-death signal is SIGCONT, so that even a stopped child wakes up to do that. SIGKILL would
  // leave the descendants running.
  RH_ASSIGN(auto child, Subprocess::Start({.argv = {(ProgramFolder() / launch.program()).string()},
                                           .env = EnvironmentFor(node, host, launch),
                                           .withheld = {"RANKHERD_TOKEN"},
                                           .output_fd = output.second.get(),
                                           .link_fd = link.second.get(),
                                           .shared_fd = vitals.get(),
                                           .own_session = true,
                                           .orphan_signal = SIGCONT}));
  near_its_gpu.reset();  // The threads that supervise the child need no NUMA binding.
  std::unique_ptr<SupervisedProcess> process(new SupervisedProcess(
      launch.process(),
      {std::move(child), std::move(link.first), std::move(page), std::move(output.first),
       std::move(log), RedactorFor(node, launch), node.oom_counter, assignment.scratch_folder(),
       std::move(after_reaping), assignment.winds_down() ? &roster : nullptr},
      assignment, uplink));
  return process;
}

SupervisedProcess::SupervisedProcess(int64_t id, Parts parts, const wire::Assignment& assignment,
                                     Uplink& uplink)
    : id_(id),
      child_(std::move(parts.child)),
      kernel_(child_->pid()),
      link_(std::move(parts.link)),
      page_(std::move(parts.page)),
      redactor_(std::move(parts.redactor)),
      uplink_(uplink),
      output_(std::move(parts.output)),
      log_(std::move(parts.log)),
      oom_(std::move(parts.oom_counter)),
      scratch_folder_(std::move(parts.scratch_folder)),
      after_reaping_(std::move(parts.after_reaping)),
      roster_(parts.roster),
      vitals_(page_, absl::Now()) {
  inbox_.Push(assignment.SerializeAsString());
  if (roster_ != nullptr) {
    const bool is_driver = assignment.gang() == kDriverRole;
    const auto observe = [this, is_driver]() -> SaveRoster::Activity {
      const wire::Vitals now = ReadVitals();
      return {.has_driver = is_driver || page_->callers > 0,
              .still = absl::Milliseconds(
                  std::max({now.still_ms(), now.silent_ms(), now.stopped_ms()}))};
    };
    roster_->Add(id_, {.ask = [this] { WindDown(); }, .observe = observe});
  }
  thread_ = std::jthread(&SupervisedProcess::Supervise, this, assignment.agent_address());
}

void SupervisedProcess::Deliver(const wire::Response& response) {
  wire::Instruction instruction;
  *instruction.mutable_response() = response;
  inbox_.Push(instruction.SerializeAsString());
}

void SupervisedProcess::RenewLease() {
  wire::Instruction instruction;
  instruction.set_renew_lease(true);
  inbox_.Push(instruction.SerializeAsString());
}

void SupervisedProcess::WindDown() {
  wire::Instruction instruction;
  instruction.set_wind_down(true);
  inbox_.Push(instruction.SerializeAsString());
}

void SupervisedProcess::OfferMove(const wire::MoveOffer& offer) {
  wire::Instruction instruction;
  *instruction.mutable_move() = offer;
  inbox_.Push(instruction.SerializeAsString());
}

void SupervisedProcess::Reset(int attempt) {
  wire::Instruction instruction;
  instruction.set_reset_for(attempt);
  inbox_.Push(instruction.SerializeAsString());
}

void SupervisedProcess::Stop() {
  wire::Instruction instruction;
  instruction.set_stop(true);
  inbox_.Push(instruction.SerializeAsString());
  const wire::Vitals vitals = ReadVitals();
  if (!vitals.awake() || vitals.stopped_ms() > 0) Kill();
  const absl::MutexLock lock(mutex_);
  kill_at_ = std::min(kill_at_, absl::Now() + kStopGrace);
}

wire::Vitals SupervisedProcess::ReadVitals() {
  const KernelState kernel = kernel_.Read();
  const absl::MutexLock lock(mutex_);
  wire::Vitals vitals = vitals_.Read(kernel, absl::Now());
  vitals.set_process(id_);
  if (!vitals.declared().empty())
    vitals.set_declared(ValidUtf8(redactor_.Redact(vitals.declared())));
  return vitals;
}

wire::ProcessFindings SupervisedProcess::Examine() {
  wire::ProcessFindings findings;
  *findings.mutable_vitals() = ReadVitals();
  findings.set_kernel_state(ValidUtf8(kernel_.Describe()));
  const absl::MutexLock lock(mutex_);
  vitals_.AddRing(findings);
  findings.set_stack(stack_.value_or(""));
  return findings;
}

void SupervisedProcess::AskForStack() {
  const wire::Vitals vitals = ReadVitals();
  const absl::MutexLock lock(mutex_);
  stack_ = "";
  if (!vitals.awake() || vitals.stopped_ms() > 0 ||
      absl::Milliseconds(vitals.silent_ms()) >= kSilentAfter || finished_)
    return;
  stack_.reset();
  wire::Instruction instruction;
  instruction.set_send_stack(true);
  inbox_.Push(instruction.SerializeAsString());
}

void SupervisedProcess::AwaitStack(absl::Time deadline) {
  const absl::MutexLock lock(mutex_);
  const auto arrived = [stack = &stack_] { return stack->has_value(); };
  mutex_.AwaitWithDeadline(absl::Condition(&arrived), deadline);
}

wire::AgentMessage SupervisedProcess::NewEvent() const {
  wire::AgentMessage message;
  message.mutable_event()->set_process(id_);
  return message;
}

void SupervisedProcess::Supervise(const std::string& agent_address) {
  wire::AgentMessage started = NewEvent();
  started.mutable_event()->set_started_pid(child_->pid());
  started.mutable_event()->set_agent_address(agent_address);
  uplink_.Send(std::move(started));

  wire::AgentMessage exited = NewEvent();
  wire::Exit& exit = *exited.mutable_event()->mutable_exit();
  {
    const std::jthread writer([this] {
      inbox_.Drain([this](const std::string& message) { link_.Send(message).IgnoreError(); });
    });
    const std::jthread reader(&SupervisedProcess::RelayReports, this);
    for (; !CheckForDeath(exit); KillIfOverdue()) CopyOutput(kDeathPollPeriod);
    inbox_.Close();
    link_.Shutdown();
  }
  CopyOutput(absl::ZeroDuration());
  WriteOutput(/*with_open_line=*/true);
  exit.set_log_tail(log_.Tail());
  *exit.mutable_findings() = Examine();
  exit.mutable_findings()->set_stack(ValidUtf8(page_->crash_stack.view()));
  uplink_.Send(std::move(exited));

  for (; !child_->HasExited(); KillIfOverdue()) CopyOutput(absl::Milliseconds(5));
  child_->Wait();
  CopyOutput(absl::ZeroDuration());
  WriteOutput(/*with_open_line=*/true);
  RemoveTree(scratch_folder_).IgnoreError();
  after_reaping_();
  finished_ = true;
  wire::AgentMessage reaped = NewEvent();
  reaped.mutable_event()->set_reaped(true);
  uplink_.Send(std::move(reaped));
  if (roster_ != nullptr) roster_->Remove(id_);
}

void SupervisedProcess::RelayReports() {
  for (auto bytes = link_.Receive(); bytes.ok(); bytes = link_.Receive()) {
    wire::AgentMessage message = NewEvent();
    wire::Report& report = *message.mutable_event()->mutable_report();
    if (!report.ParseFromString(*bytes)) continue;
    if (IsHumanReadable(report)) redactor_.Redact(report);
    if (report.has_stack()) {
      const absl::MutexLock lock(mutex_);
      stack_ = report.stack();
    } else {
      uplink_.Send(std::move(message));
    }
  }
}

void SupervisedProcess::CopyOutput(absl::Duration timeout) {
  // After end of file the descriptor is -1. poll() ignores it, and just sleeps for the timeout.
  pollfd readable = {.fd = output_.get(), .events = POLLIN, .revents = 0};
  if (poll(&readable, 1, static_cast<int>(absl::ToInt64Milliseconds(timeout))) <= 0)
    return WriteOutput(/*with_open_line=*/true);
  std::array<char, 64 << 10> buffer;
  // At most one pipe buffer is copied in a call, so that a flood of output cannot keep this thread
  // from noticing that the process has died.
  for (int copied = 0; copied < kPipeBytes;) {
    const ssize_t count = read(output_.get(), buffer.data(), buffer.size());
    if (count == 0) output_ = Descriptor();
    if (count <= 0) return;
    open_line_.append(buffer.data(), count);
    WriteOutput(/*with_open_line=*/open_line_.size() >= kPipeBytes);
    copied += static_cast<int>(count);
  }
}

void SupervisedProcess::WriteOutput(bool with_open_line) {
  const size_t end = with_open_line ? open_line_.size() : open_line_.find_last_of("\r\n") + 1;
  log_.Append(redactor_.Redact(std::string_view(open_line_).substr(0, end)));
  open_line_.erase(0, end);
}

bool SupervisedProcess::CheckForDeath(wire::Exit& exit) {
  const KernelState kernel = kernel_.Read();
  if (kernel.resident_bytes > 0) exit.set_held_bytes(kernel.resident_bytes);
  exit.set_peak_bytes(std::max(exit.peak_bytes(), exit.held_bytes()));

  std::optional<ExitStatus> status = child_->Peek();
  if (!status && kernel.exit_status != 0) status = ExitStatus::Decode(kernel.exit_status);
  if (const int signal = page_->fatal_signal; signal != 0) status = ExitStatus{.signal = signal};
  if (!status) {
    oom_.Update(absl::Now());
    return false;
  }
  exit.set_code(status->code);
  exit.set_signal(status->signal);
  exit.set_oom_killed(status->signal == SIGKILL && oom_.HasRisen());
  return true;
}

void SupervisedProcess::KillIfOverdue() {
  const absl::MutexLock lock(mutex_);
  if (absl::Now() >= kill_at_) Kill();
}

}  // namespace rankherd
