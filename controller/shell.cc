#include "controller/shell.h"

#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "common/file.h"
#include "common/log.h"
#include "common/status.h"
#include "common/text.h"
#include "controller/diagnosis/activity.h"
#include "controller/views.h"

namespace rankherd {
namespace {

constexpr absl::Duration kWatchPeriod = absl::Seconds(1);
constexpr absl::Duration kErrorWritePatience = absl::Seconds(3);
constexpr absl::Duration kAnswerTimeout = absl::Seconds(5);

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

ControllerShell::~ControllerShell() {
  for (const auto& [job, write] : error_writes_)
    write.done->WaitForNotificationWithDeadline(write.deadline);
}

void ControllerShell::Step(const Event& event) {
  Commands commands = Apply(state_, event, absl::Now());
  for (auto& [agent, command] : commands.to_agents) {
    if (agents_.contains(agent)) agents_.at(agent)->outbox.Push(std::move(command));
  }
  for (const AgentId& agent : commands.disconnect) {
    if (agents_.contains(agent)) agents_.at(agent)->hang_up();
  }
  for (Commands::AppendError& append : commands.errors) WriteError(std::move(append));
  for (const std::string& line : commands.log) Log(Printable(line));
}

void ControllerShell::WriteError(Commands::AppendError append) {
  const auto done = std::make_shared<absl::Notification>();
  error_writes_[append.job] = {done, absl::Now() + kErrorWritePatience};
  std::thread([done, append = std::move(append)] {
    const absl::Status status = AppendToFile(append.file, ToJson(append.error) + "\n");
    if (!status.ok()) Log(status.message());
    done->Notify();
  }).detach();
}

absl::StatusOr<AgentId> ControllerShell::Attach(const wire::NodeOffer& offer,
                                                AgentConnection& connection) {
  const absl::MutexLock lock(mutex_);
  RH_TRY(CheckOffer(state_, offer));
  AgentId agent = {offer.name(), ++last_incarnation_};
  agents_[agent] = &connection;
  wire::AgentCommand welcome;
  welcome.set_welcome(true);
  connection.outbox.Push(std::move(welcome));
  Step(NodeJoined{offer, agent.incarnation});
  return agent;
}

void ControllerShell::Receive(const AgentId& agent, wire::AgentMessage message) {
  const absl::MutexLock lock(mutex_);
  const auto asked =
      answers_.find(message.has_log() ? message.log().id() : message.findings().id());
  if (asked != answers_.end()) asked->second.push_back(message);
  Step(FromAgent{agent, std::move(message)});
}

void ControllerShell::Detach(const AgentId& agent) {
  const absl::MutexLock lock(mutex_);
  agents_.erase(agent);
  Step(AgentDisconnected{agent});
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
    return now.state != before || (now.settled() && !error_writes_.contains(number)) ||
           now.dropped_notes + std::ssize(now.notes) > request.next_note();
  };
  mutex_.AwaitWithTimeout(absl::Condition(&has_news), kWatchPeriod);
  RH_ASSIGN(job, FindJob(state_, request.job()));
  wire::JobUpdate update = UpdateSince(*job, request.next_note());
  // Whoever stops following a failed job may read its errors.jsonl next.
  if (error_writes_.contains(job->number)) {
    update.set_settled(false);
    update.set_kept(false);
  }
  return update;
}

bool ControllerShell::Ask(const std::string& node, wire::AgentCommand question) {
  const auto agent = agents_.find({node, state_.nodes.at(node).incarnation});
  if (agent != agents_.end()) agent->second->outbox.Push(std::move(question));
  return agent != agents_.end();
}

std::vector<wire::AgentMessage> ControllerShell::AwaitAnswers(int64_t question, size_t count) {
  const auto answered = [answers = &answers_[question], count] { return answers->size() >= count; };
  mutex_.AwaitWithTimeout(absl::Condition(&answered), kAnswerTimeout);
  return std::move(answers_.extract(question).mapped());
}

absl::StatusOr<wire::LogChunk> ControllerShell::ReadLog(const wire::LogRequest& request) {
  const absl::MutexLock lock(mutex_);
  RH_ASSIGN(const JobRecord* job, FindJob(state_, request.job()));
  RH_ASSIGN(const ProcessRecord* process, FindProcess(*job, request.actor()));
  const std::string node = process->seat.node;
  const int64_t question = --last_question_;
  wire::AgentCommand command;
  wire::AgentCommand::ReadLog& read = *command.mutable_read_log();
  read.set_id(question);
  read.set_job(job->id);
  read.set_gang(process->gang);
  read.set_rank(process->rank);
  read.set_offset(request.offset());
  const std::vector<wire::AgentMessage> answers =
      AwaitAnswers(question, Ask(node, std::move(command)) ? 1 : 0);
  if (!answers.empty()) return answers.front().log().chunk();
  return absl::FailedPreconditionError(absl::StrCat("the log of ", request.actor(), " is on node ",
                                                    node, ", which does not answer"));
}

absl::StatusOr<wire::Stacks> ControllerShell::ReadStacks(const std::string& id) {
  const absl::MutexLock lock(mutex_);
  RH_ASSIGN(const JobRecord* job, FindJob(state_, id));
  const std::string job_id = job->id;
  if (job->awaited_processes == 0) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", job_id, " is ", StateName(job->state), " and has no processes",
                     job->error ? "; `rankherd explain` shows what was saved with its error" : ""));
  }
  const int64_t question = --last_question_;
  std::map<std::string, wire::AgentCommand> commands;
  for (const auto& [process_id, process] : job->processes) {
    if (!IsAlive(process)) continue;
    wire::Examine& examine = *commands[process.seat.node].mutable_examine();
    examine.set_id(question);
    examine.set_stacks(true);
    examine.add_processes(process_id);
    examine.add_witnesses(process_id);
  }
  size_t asked = 0;
  for (auto& [node, command] : commands) asked += Ask(node, std::move(command)) ? 1 : 0;

  std::map<ProcessId, wire::ProcessFindings> findings;
  for (const wire::AgentMessage& answer : AwaitAnswers(question, asked)) {
    for (const wire::ProcessFindings& found : answer.findings().processes())
      findings[found.vitals().process()] = found;
  }
  RH_ASSIGN(job, FindJob(state_, job_id));
  return DescribeStacks(*job, findings);
}

void ControllerShell::AdvanceClock() {
  const absl::MutexLock lock(mutex_);
  Step(Tick{});
  std::erase_if(error_writes_, [](const auto& entry) {
    return entry.second.done->HasBeenNotified() || absl::Now() > entry.second.deadline;
  });
}

}  // namespace rankherd
