#include "controller/shell.h"

#include "absl/base/no_destructor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "common/file.h"
#include "common/log.h"
#include "common/status.h"
#include "common/text.h"
#include "controller/core/views.h"
#include "controller/error_file.h"

namespace rankherd {
namespace {

constexpr absl::Duration kWatchPeriod = absl::Seconds(1);
constexpr absl::Duration kErrorWriteTimeout = absl::Seconds(3);
constexpr absl::Duration kAnswerTimeout = absl::Seconds(5);
// The longest time for which a change stays unsaved if no command is waiting for it to be stored.
constexpr absl::Duration kSavePeriod = absl::Seconds(1);
constexpr absl::Duration kSaveTimeout = absl::Seconds(10);

// Returns the prefix of a job's id. It has only letters, digits and hyphens, because the id becomes
// a folder name on every node.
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

int64_t QuestionOf(const wire::AgentMessage& message) {
  return message.has_log()          ? message.log().id()
         : message.has_inspection() ? message.inspection().id()
                                    : message.findings().id();
}

// Rewords a storage error, for a change that has taken effect although it could not be saved.
absl::Status InEffect(const absl::Status& saved) {
  return absl::IsFailedPrecondition(saved)
             ? Prefixed("that is done, but will not outlast a restart", saved)
             : saved;
}

absl::Status ControllerStopping() { return absl::UnavailableError("the controller is stopping"); }

}  // namespace

ControllerShell::ControllerShell(ClusterState state, const Restarted& restart, const Store* store)
    : store_(store), state_(std::move(state)) {
  const absl::MutexLock lock(mutex_);
  Step(restart);
  saver_ = std::jthread([this] {
    while (SaveAndAct()) {
    }
  });
}

ControllerShell::~ControllerShell() {
  Stop();
  for (const auto& [job, write] : error_writes_)
    write->done.WaitForNotificationWithDeadline(write->deadline);
}

void ControllerShell::Stop() {
  {
    const absl::MutexLock lock(mutex_);
    stopped_ = true;
  }
  if (saver_.joinable()) saver_.join();
}

void ControllerShell::Step(const Event& event) {
  if (stopped_) return;
  Commands commands = Apply(state_, event, absl::Now());
  for (Commands::ToAgent& addressed : commands.to_agents) {
    // A disconnected agent is skipped. It is sent its unacknowledged commands when it reconnects.
    const auto agent = agents_.find(addressed.agent);
    if (agent != agents_.end()) unsent_[agent->second].push_back(std::move(addressed.command));
  }
  for (const AgentId& agent : commands.disconnect) {
    if (agents_.contains(agent)) effects_.emplace_back([to = agents_.at(agent)] { to->HangUp(); });
  }
  for (Commands::AppendError& append : commands.errors) QueueErrorWrite(std::move(append));
  for (std::string& folder : commands.removals) {
    effects_.emplace_back([folder = std::move(folder)] {
      std::thread([folder] { RemoveTree(folder).IgnoreError(); }).detach();
    });
  }
  for (const auto& [level, text, where] : commands.log)
    WriteLog(level, where.file_name(), static_cast<int>(where.line()), OneLine(text));
}

void ControllerShell::QueueErrorWrite(Commands::AppendError append) {
  const auto write = std::make_shared<ErrorWrite>();
  write->deadline = absl::Now() + kErrorWriteTimeout;
  error_writes_[append.job] = write;
  effects_.emplace_back([write, append = std::move(append)] {
    std::thread([write, append] {
      write->outcome = AppendErrorOnce(append);
      write->done.Notify();
    }).detach();
  });
}

bool ControllerShell::SaverHasWork() const {
  return stopped_ || !unsent_.empty() || !effects_.empty() || saves_asked_ > saves_done_;
}

bool ControllerShell::SaveAndAct() {
  mutex_.LockWhenWithTimeout(absl::Condition(this, &ControllerShell::SaverHasWork), kSavePeriod);
  Unsaved unsaved = std::exchange(state_.unsaved, {});
  auto unsent = std::exchange(unsent_, {});
  const std::vector<std::function<void()>> effects = std::exchange(effects_, {});
  const int64_t asked = saves_asked_;
  const bool goes_on = !stopped_;
  if (store_ != nullptr && !unsaved.empty()) {
    const Records changes = RecordsOf(state_, unsaved);
    saving_since_ = state_.clock.now();
    mutex_.unlock();
    const absl::Status saved = store_->Commit(changes);
    mutex_.lock();
    saving_since_ = absl::InfiniteFuture();
    last_save_ = saved;
    // A full disk on the controller must not end jobs. They keep running, although a restart would
    // lose the unsaved changes, and the save is retried in the next round.
    if (!saved.ok()) {
      state_.unsaved.nodes.merge(unsaved.nodes);
      state_.unsaved.jobs.merge(unsaved.jobs);
      state_.unsaved.parts.merge(unsaved.parts);
      state_.unsaved.submissions.merge(unsaved.submissions);
    }
  }
  mutex_.unlock();
  for (auto& [agent, commands] : unsent) agent->Send(std::move(commands));
  for (const std::function<void()>& effect : effects) effect();
  const absl::MutexLock lock(mutex_);
  saves_done_ = asked;
  return goes_on;
}

absl::Status ControllerShell::StorageTrouble() const {
  const bool hangs = state_.clock.now() - saving_since_ > kSaveTimeout / 2;
  if (!hangs && last_save_.ok()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the controller cannot save its state: ",
                   hangs ? "its disk does not answer" : last_save_.message()));
}

absl::Status ControllerShell::AwaitSaved() {
  if (stopped_) return ControllerStopping();
  const auto served = [this, ticket = ++saves_asked_] {
    mutex_.AssertReaderHeld();
    return saves_done_ >= ticket || (state_.clock.now() - saving_since_ > kSaveTimeout);
  };
  mutex_.Await(absl::Condition(&served));
  return StorageTrouble();
}

bool ControllerShell::IsCurrent(const AgentId& agent, const AgentConnection& connection) const {
  const auto found = agents_.find(agent);
  return found != agents_.end() && found->second.get() == &connection;
}

absl::Status ControllerShell::Attach(const wire::NodeOffer& offer,
                                     std::shared_ptr<AgentConnection> connection) {
  const absl::MutexLock lock(mutex_);
  if (stopped_) return ControllerStopping();
  RH_TRY(CheckOffer(state_, offer));
  // The agent's previous stream may still look open on this side, so it is closed here.
  if (auto earlier =
          std::exchange(agents_[{offer.name(), offer.incarnation()}], std::move(connection)))
    effects_.emplace_back([earlier] { earlier->HangUp(); });
  Step(NodeJoined{offer});
  return absl::OkStatus();
}

void ControllerShell::Receive(const AgentId& agent, const AgentConnection& connection,
                              wire::AgentMessage message) {
  const absl::MutexLock lock(mutex_);
  if (!IsCurrent(agent, connection)) return;
  if (const auto asked = answers_.find(QuestionOf(message)); asked != answers_.end())
    asked->second[agent.node] = message;
  Step(FromAgent{agent, std::move(message)});
}

void ControllerShell::Detach(const AgentId& agent, const AgentConnection& connection) {
  const absl::MutexLock lock(mutex_);
  if (!IsCurrent(agent, connection)) return;
  agents_.erase(agent);
  Step(AgentDisconnected{agent});
}

void ControllerShell::Leave(const AgentId& agent) {
  const absl::MutexLock lock(mutex_);
  Step(AgentLeft{agent});
}

absl::StatusOr<std::string> ControllerShell::Submit(const wire::Submission& submission) {
  const absl::MutexLock lock(mutex_);
  RH_TRY(StorageTrouble());
  const auto earlier = std::ranges::find(state_.jobs, submission.key(), [](const auto& entry) {
    return entry.second.submission.key();
  });
  std::string id;
  if (earlier != state_.jobs.end() && !submission.key().empty()) {
    id = earlier->second.id;
  } else {
    RH_TRY(CheckSubmission(state_, submission));
    do {
      id = absl::StrFormat("%s%06x", IdStem(submission.name()), absl::Uniform(random_, 0, 1 << 24));
    } while (FindJob(state_, id).ok());
  }
  Step(JobSubmitted{id, submission});
  absl::Status saved = AwaitSaved();
  if (saved.ok()) return id;
  // The user is about to be told that the submission failed, so the job must not run.
  if (const auto job = FindJob(state_, id); job.ok()) Step(JobCancelled{(*job)->number});
  return saved;
}

ControllerShell::WindDowns ControllerShell::CountWindDowns() {
  const absl::MutexLock lock(mutex_);
  WindDowns counts;
  for (const auto& [number, job] : state_.jobs) {
    counts.possible += job.state == JobState::kRunning && job.submission.winds_down() ? 1 : 0;
    counts.under_way += (job.winding_down && !job.settled()) || job.rescuing() ? 1 : 0;
  }
  return counts;
}

absl::Status ControllerShell::Cancel(const wire::CancelRequest& request) {
  const absl::MutexLock lock(mutex_);
  RH_ASSIGN(const JobRecord* job, FindJob(state_, request.id()));
  Step(JobCancelled{job->number, request.save()});
  return InEffect(AwaitSaved());
}

absl::Status ControllerShell::Drain(const wire::DrainRequest& request) {
  const absl::MutexLock lock(mutex_);
  RH_TRY(FindNode(state_, request.node()));
  Step(NodeDrained{request.node(), request.undo(), request.move()});
  return InEffect(AwaitSaved());
}

absl::Status ControllerShell::SetFact(std::string_view name, std::string_view value) {
  absl::Status outcome;
  absl::Notification done;
  {
    const absl::MutexLock lock(mutex_);
    effects_.emplace_back([&] {
      outcome = store_->SetFact(name, value);
      done.Notify();
    });
  }
  done.WaitForNotification();
  return outcome;
}

absl::StatusOr<v1::ClusterStatus> ControllerShell::Describe(const wire::StatusRequest& request) {
  const absl::MutexLock lock(mutex_);
  RH_ASSIGN(v1::ClusterStatus status, DescribeCluster(state_, request));
  if (const absl::Status trouble = StorageTrouble(); !trouble.ok())
    status.set_warning(ValidUtf8(trouble.message()));
  return status;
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
  return UpdateSince(*job, request.next_note());
}

ControllerShell::Answers ControllerShell::Ask(int64_t question, Questions questions) {
  size_t asked = 0;
  for (auto& [name, command] : questions) {
    const auto node = state_.nodes.find(name);
    const auto agent = node == state_.nodes.end()
                           ? agents_.end()
                           : agents_.find({name, node->second.incarnation()});
    if (agent == agents_.end()) continue;
    unsent_[agent->second].push_back(std::move(command));
    ++asked;
  }
  const auto answered = [answers = &answers_[question], asked] { return answers->size() >= asked; };
  mutex_.AwaitWithTimeout(absl::Condition(&answered), kAnswerTimeout);
  return std::move(answers_.extract(question).mapped());
}

absl::StatusOr<wire::LogChunk> ControllerShell::ReadLog(const wire::LogRequest& request) {
  const absl::MutexLock lock(mutex_);
  RH_ASSIGN(const JobRecord* job, FindJob(state_, request.job()));
  RH_ASSIGN(const ProcessRecord* process, FindProcess(*job, request.actor()));
  const std::string node = process->seat.node;
  Questions questions;
  wire::AgentCommand::ReadLog& read = *questions[node].mutable_read_log();
  read.set_id(--last_question_);
  read.set_job(job->id);
  read.set_gang(process->gang);
  read.set_rank(process->rank);
  read.set_offset(request.offset());
  const Answers answers = Ask(last_question_, std::move(questions));
  if (!answers.empty()) return answers.begin()->second.log().chunk();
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
  Questions questions;
  for (auto& [node, examine] : ExaminationsOf(*job, [](ProcessId) { return true; })) {
    examine.set_id(question);
    examine.set_stacks(true);
    *questions[node].mutable_examine() = std::move(examine);
  }
  std::map<ProcessId, wire::ProcessFindings> findings;
  for (const auto& [node, answer] : Ask(question, std::move(questions))) {
    for (const wire::ProcessFindings& found : answer.findings().processes())
      findings[found.vitals().process()] = found;
  }
  RH_ASSIGN(job, FindJob(state_, job_id));
  return DescribeStacks(*job, findings);
}

wire::Inspections ControllerShell::InspectNodes(const wire::Inspects& inspects) {
  const absl::MutexLock lock(mutex_);
  const int64_t question = --last_question_;
  Questions questions;
  for (const auto& [node, asked] : inspects.nodes()) {
    wire::Inspect& inspect = *questions[node].mutable_inspect() = asked;
    inspect.set_id(question);
    inspect.set_job(0);
    inspect.set_patience_ms(absl::ToInt64Milliseconds(kAnswerTimeout / 2));
  }
  wire::Inspections inspections;
  for (const auto& [node, answer] : Ask(question, std::move(questions)))
    (*inspections.mutable_nodes())[node] = answer.inspection();
  return inspections;
}

void ControllerShell::AdvanceClock() {
  const absl::MutexLock lock(mutex_);
  Step(Tick{});
  for (auto write = error_writes_.begin(); write != error_writes_.end();) {
    const bool done = write->second->done.HasBeenNotified();
    const bool over = done || absl::Now() > write->second->deadline;
    if (over) Step(ErrorRecorded{write->first, done ? write->second->outcome : absl::OkStatus()});
    write = over ? error_writes_.erase(write) : std::next(write);
  }
  const absl::Status trouble = StorageTrouble();
  if (std::exchange(trouble_logged_, !trouble.ok()) != trouble.ok()) return;
  if (trouble.ok()) {
    RH_LOG(kInfo, "the controller saves its state again");
  } else {
    RH_LOG(kError, trouble.message());
  }
}

}  // namespace rankherd
