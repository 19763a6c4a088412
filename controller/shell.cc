#include "controller/shell.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "common/file.h"
#include "common/log.h"
#include "common/status.h"
#include "common/text.h"
#include "controller/views.h"

namespace rankherd {
namespace {

constexpr absl::Duration kWatchPeriod = absl::Seconds(1);
constexpr absl::Duration kLogReadTimeout = absl::Seconds(5);

// Ids become folder names on every node.
std::string IdStem(std::string_view name) {
  std::string stem;
  for (const char c : name.substr(0, 32)) {
    if (absl::ascii_isalnum(c)) {
      stem += c;
    } else if (!stem.empty() && stem.back() != '-') {
      stem += '-';
    }
  }
  if (stem.empty()) return "job-";
  return stem.back() == '-' ? stem : stem + '-';
}

}  // namespace

ControllerShell::ControllerShell()
    : error_writer_([this] {
        errors_.Drain([this](const Commands::AppendError& append) { WriteError(append); });
      }) {}

ControllerShell::~ControllerShell() { errors_.Close(); }

void ControllerShell::Step(const Event& event) {
  Commands commands = Apply(state_, event, absl::Now());
  for (auto& [node, command] : commands.to_agents) {
    if (const auto agent = agents_.find(node); agent != agents_.end()) {
      agent->second->Push(std::move(command));
    }
  }
  for (Commands::AppendError& append : commands.errors) {
    ++unwritten_errors_;
    errors_.Push(std::move(append));
  }
  for (const std::string& line : commands.log) Log(Printable(line));
}

void ControllerShell::WriteError(const Commands::AppendError& append) {
  const absl::Status status = AppendToFile(append.file, ToJson(append.error) + "\n");
  if (!status.ok()) Log(status.message());
  const absl::MutexLock lock(mutex_);
  --unwritten_errors_;
}

absl::Status ControllerShell::Attach(const wire::NodeOffer& offer, AgentOutbox& outbox) {
  const absl::MutexLock lock(mutex_);
  RH_TRY(CheckOffer(state_, offer));
  agents_[offer.name()] = &outbox;
  wire::AgentCommand welcome;
  welcome.set_welcome(true);
  outbox.Push(std::move(welcome));
  Step(NodeJoined{offer});
  return absl::OkStatus();
}

void ControllerShell::Receive(const wire::AgentMessage& message) {
  const absl::MutexLock lock(mutex_);
  if (message.has_event()) {
    Step(message.event());
  } else if (const auto read = log_reads_.find(message.log().id()); read != log_reads_.end()) {
    read->second = message.log().data();
  }
}

void ControllerShell::Detach(const std::string& node) {
  const absl::MutexLock lock(mutex_);
  agents_.erase(node);
  Step(NodeLost{node});
}

absl::StatusOr<std::string> ControllerShell::Submit(const wire::Submission& submission) {
  RH_TRY(CheckSubmission(submission));
  const absl::MutexLock lock(mutex_);
  std::string id;
  do {
    id = absl::StrFormat("%s%06x", IdStem(submission.name()), absl::Uniform(random_, 0, 1 << 24));
  } while (FindJob(state_, id).ok());
  Step(JobSubmitted{id, submission});
  return id;
}

absl::Status ControllerShell::Cancel(const std::string& id) {
  const absl::MutexLock lock(mutex_);
  RH_ASSIGN(const JobRecord* job, FindJob(state_, id));
  Step(JobCancelled{job->number});
  return absl::OkStatus();
}

absl::StatusOr<v1::ClusterStatus> ControllerShell::Describe(const std::string& id) {
  const absl::MutexLock lock(mutex_);
  return DescribeCluster(state_, id);
}

absl::StatusOr<wire::JobUpdate> ControllerShell::Watch(const wire::WatchRequest& request) {
  const absl::MutexLock lock(mutex_);
  RH_ASSIGN(const JobRecord* job, FindJob(state_, request.job()));
  const auto has_news = [&, number = job->number, before = job->state] {
    mutex_.AssertReaderHeld();
    const auto found = state_.jobs.find(number);
    if (found == state_.jobs.end()) return true;
    const JobRecord& now = found->second;
    return now.state != before || (now.settled() && unwritten_errors_ == 0) ||
           now.dropped_notes + std::ssize(now.notes) > request.next_note();
  };
  mutex_.AwaitWithTimeout(absl::Condition(&has_news), kWatchPeriod);
  RH_ASSIGN(job, FindJob(state_, request.job()));
  wire::JobUpdate update = UpdateSince(*job, request.next_note());
  // Whoever sees a failed job settle may read its errors.jsonl next.
  if (job->error && unwritten_errors_ > 0) update.set_settled(false);
  return update;
}

absl::StatusOr<std::string> ControllerShell::ReadLog(const wire::LogRequest& request) {
  const absl::MutexLock lock(mutex_);
  RH_ASSIGN(const JobRecord* job, FindJob(state_, request.job()));
  RH_ASSIGN(const ProcessRecord* process, FindProcess(*job, request.actor()));
  absl::Status unreachable =
      absl::FailedPreconditionError(absl::StrCat("the log of ", request.actor(), " is on node ",
                                                 process->seat.node, ", which does not answer"));
  const auto agent = agents_.find(process->seat.node);
  if (agent == agents_.end()) return unreachable;

  const int64_t id = ++last_log_read_;
  wire::AgentCommand command;
  wire::AgentCommand::ReadLog& read = *command.mutable_read_log();
  read.set_id(id);
  read.set_job(job->id);
  read.set_gang(process->gang);
  read.set_rank(process->rank);
  read.set_offset(request.offset());
  agent->second->Push(std::move(command));

  const auto answered = [reply = &log_reads_[id]] { return reply->has_value(); };
  mutex_.AwaitWithTimeout(absl::Condition(&answered), kLogReadTimeout);
  std::optional<std::string> data = std::move(log_reads_.extract(id).mapped());
  if (!data) return unreachable;
  return *std::move(data);
}

void ControllerShell::AdvanceClock() {
  const absl::MutexLock lock(mutex_);
  Step(Tick{});
}

}  // namespace rankherd
