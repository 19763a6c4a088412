#include "worker/reward/python_reward.h"

#include <cmath>
#include <utility>

#include "absl/time/clock.h"
#include "common/durations.h"
#include "common/log.h"
#include "common/observer_clock.h"
#include "common/status.h"
#include "common/variables.h"
#include "rankherd/progress.h"
#include "runtime/trace.h"

namespace rankherd {
namespace {

// This margin lets a slow reward be reported as REWARD_FAILED, with its row, before hang detection
// declares this actor hung.
constexpr absl::Duration kTimeToReport = absl::Seconds(10);
// An async function's process gets this much extra time, so that its event loop can cancel the late
// calls and still return the results of the others.
constexpr absl::Duration kTimeToCancel = absl::Seconds(2);
// An async function's process comes back for new calls this often while it has calls running.
constexpr absl::Duration kAsyncPollPeriod = absl::Milliseconds(10);

}  // namespace

absl::StatusOr<std::unique_ptr<PythonReward>> PythonReward::Start(
    const wire::RewardTerm& spec, const wire::RewardConfig& config) {
  std::unique_ptr<PythonReward> reward(new PythonReward(spec, config));
  const DeclaredWait wait(DurationOf(config.import_timeout()) + kTimeToReport,
                          "importing " + spec.python());
  const int workers = std::max(1, spec.workers());
  for (int i = 0; i < workers; ++i)
    reward->threads_.emplace_back(&PythonReward::Serve, reward.get());
  PythonReward& pool = *reward;
  const auto all_have_tried = [&]() ABSL_SHARED_LOCKS_REQUIRED(pool.mutex_) {
    return pool.imported_ == workers;
  };
  const absl::MutexLock lock(pool.mutex_, absl::Condition(&all_have_tried));
  RH_TRY(pool.import_failure_);
  return reward;
}

PythonReward::~PythonReward() {
  const absl::MutexLock lock(mutex_);
  closed_ = true;
}

PythonReward::Form PythonReward::form() {
  const absl::MutexLock lock(mutex_);
  return form_;
}

absl::StatusOr<PythonReward::Host> PythonReward::Import() const {
  absl::StatusOr<PythonProcess> process =
      PythonProcess::StartHost("reward_host.py", config_.interpreter(), config_.copies());
  if (!process.ok()) return Invalid("interpreter: ", process.status().message());
  const auto loaded = process->Call(
      "load", {{"target", spec_.python()}, {"kwargs", JsonWithSecrets(spec_.kwargs_json())}},
      DurationOf(config_.import_timeout()));
  if (loaded.ok()) {
    return Host{*std::move(process),
                {.takes_groups = (*loaded)["takes_groups"],
                 .is_async = (*loaded)["is_async"],
                 .columns_needed = (*loaded)["columns_needed"]}};
  }
  v1::Error error =
      MakeError(v1::Error::INVALID_JOB,
                absl::IsInvalidArgument(loaded.status())
                    ? loaded.status().message()
                    : Prefixed("while importing " + spec_.python(), loaded.status()).message());
  if (error.summary().find("ModuleNotFoundError") != std::string::npos) {
    error.set_hint(absl::StrCat(
        "Set `interpreter` to a Python that has the reward's packages",
        spec_.python().starts_with('/') ? "." : ", or name a file as FILE.py:FUNCTION."));
  }
  if (!process->Traceback().empty()) AddEvidence(error, "traceback", process->Traceback());
  return ToStatus(error, absl::StatusCode::kInvalidArgument);
}

absl::Duration PythonReward::longest_call() const {
  // An async call may use up its own time, and then that of another call that blocks the event
  // loop.
  return DurationOf(config_.import_timeout()) + 2 * (DurationOf(spec_.timeout()) + kTimeToCancel) +
         kTimeToReport;
}

void PythonReward::Score(std::shared_ptr<const wire::ScoreRequest> request, int tolerated,
                         Listener listener) {
  const auto scoring =
      std::make_shared<Scoring>(Scoring{std::move(request), std::move(listener), tolerated});
  const absl::MutexLock lock(mutex_);
  int place = 0;
  for (int group = 0; group < scoring->request->groups_size(); ++group) {
    const int size = scoring->request->groups(group).responses_size();
    const int count = form_.takes_groups ? size : 1;
    for (int first = 0; first < size; first += count, ++scoring->open_calls)
      queue_.push_back({scoring, group, first, count, place + first});
    place += size;
  }
  scoring->grades.resize(place);
}

std::optional<std::vector<PythonReward::Call>> PythonReward::NextCalls(size_t running) {
  const auto may_go_on = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return closed_ || running > 0 || !queue_.empty();
  };
  const absl::MutexLock lock(mutex_, absl::Condition(&may_go_on));
  if (closed_) return std::nullopt;
  const size_t at_once = form_.is_async ? std::max(1, spec_.concurrency()) : 1;
  const size_t workers = std::max(1, spec_.workers());
  const size_t wanted = std::min(at_once - running, (queue_.size() + workers - 1) / workers);
  std::vector<Call> calls;
  for (; calls.size() < wanted; queue_.pop_front()) calls.push_back(std::move(queue_.front()));
  return calls;
}

void PythonReward::Serve() {
  absl::StatusOr<Host> host = Import();
  {
    const absl::MutexLock lock(mutex_);
    import_failure_.Update(host.status());
    if (host.ok()) form_ = host->form;
    ++imported_;
  }
  RunningCalls running;
  int64_t next_id = 0;
  ObserverClock clock;
  while (std::optional<std::vector<Call>> calls = NextCalls(running.size())) {
    for (const Call& call : *calls) call.scoring->listener.count_running(1);
    if (running.empty() && (!host.ok() || !host->process.IsAlive())) host = Import();
    clock.Advance(absl::Now());
    const int64_t first_new = next_id;
    for (Call& call : *calls) (running[next_id++] = std::move(call)).start = clock.now();

    // The event loop cancels a late call, so a call that is later still has ignored that.
    const absl::Time overdue = clock.now() - DurationOf(spec_.timeout()) - kTimeToCancel;
    if (running.begin()->second.start < overdue) {
      host = absl::DeadlineExceededError("a call has ignored its cancellation");
      // The process will be replaced, and the calls that still have time start again in the new
      // one.
      while (running.rbegin()->second.start >= overdue)
        Requeue(std::move(running.extract(std::prev(running.end())).mapped()));
    }
    const absl::Status status = host.ok() ? Exchange(*host, running, first_new) : host.status();
    if (!status.ok()) Abandon(host, status, running);
  }
}

absl::Status PythonReward::Exchange(Host& host, RunningCalls& running, int64_t first_new) {
  const TraceSpan span("row", std::to_string(running.begin()->second.prompt().row()));
  const absl::Duration timeout = DurationOf(spec_.timeout());
  nlohmann::json arguments = {{"calls", nlohmann::json::object()},
                              {"timeout", absl::ToDoubleSeconds(timeout)},
                              {"patience", absl::ToDoubleSeconds(kAsyncPollPeriod)}};
  for (auto next = running.lower_bound(first_new); next != running.end(); ++next) {
    const auto& [id, call] = *next;
    const wire::ScoreRequest& request = *call.scoring->request;
    nlohmann::json& sent = arguments["calls"][std::to_string(id)];
    sent["context"] = call.prompt().context_json();
    sent["progress"] = {{"step", request.step()},
                        {"total_steps", request.total_steps()},
                        {"epochs_per_step", request.epochs_per_step()}};
    for (int i = call.first; i < call.first + call.count; ++i) {
      sent["texts"].push_back(call.prompt().responses(i).text());
      sent["episodes"].push_back(call.prompt().responses(i).episode_json());
      sent["tokens"].push_back(std::span(call.prompt().responses(i).tokens()));
    }
  }
  RH_ASSIGN(const nlohmann::json results,
            host.process.Call("score", std::move(arguments),
                              host.form.is_async ? timeout + kTimeToCancel : timeout));
  for (const auto& [id, found] : results.items()) {
    const auto ended = running.extract(std::stoll(id));
    if (ended.empty()) continue;
    std::vector<Grade> grades(ended.mapped().count);
    for (int i = 0; i < ended.mapped().count; ++i)
      grades[i] = GradeIn(found.at(i), ended.mapped(), i);
    End(ended.mapped(), std::move(grades));
  }
  return absl::OkStatus();
}

void PythonReward::Abandon(const absl::StatusOr<Host>& host, const absl::Status& cause,
                           RunningCalls& running) {
  // A SIGKILL from outside says nothing about the responses, so the calls are retried once.
  const bool is_blameless = host.ok() && host->process.WasKilledByAnother();
  if (is_blameless) {
    RH_LOG(kWarning, "a process of ", spec_.python(),
           " was killed by SIGKILL; its calls are made again");
  }
  for (auto& [id, call] : std::exchange(running, {})) {
    if (is_blameless && !std::exchange(call.is_retry, true)) {
      Requeue(std::move(call));
      continue;
    }
    std::vector<Grade> grades(call.count);
    for (int i = 0; i < call.count; ++i)
      grades[i].failure = Failure(call, i, cause, host.ok() ? host->process.Traceback() : "");
    End(call, std::move(grades));
  }
}

void PythonReward::Requeue(Call call) {
  call.scoring->listener.count_running(-1);
  const absl::MutexLock lock(mutex_);
  queue_.push_front(std::move(call));
}

void PythonReward::End(const Call& call, std::vector<Grade> grades) {
  Scoring& scoring = *call.scoring;
  scoring.listener.count_running(-1);
  absl::ReleasableMutexLock lock(mutex_);
  if (scoring.open_calls == 0) return;
  for (const Grade& grade : grades) scoring.tolerated -= grade.failure ? 1 : 0;
  std::ranges::move(grades, scoring.grades.begin() + call.place);
  const bool gives_up = scoring.tolerated < 0;
  if (gives_up) std::erase_if(queue_, [&](const Call& one) { return one.scoring == call.scoring; });
  scoring.open_calls = gives_up ? 0 : scoring.open_calls - 1;
  if (scoring.open_calls > 0) return;
  lock.Release();
  scoring.listener.done(std::move(scoring.grades), gives_up);
}

Grade PythonReward::GradeIn(const nlohmann::json& result, const Call& call, int response) const {
  if (result.contains("raised")) {
    return {.failure = Failure(call, response, PythonProcess::FailureIn(result),
                               result.value("traceback", ""))};
  }
  Grade grade;
  result["extras"].get_to(grade.extras);
  result["notes"].get_to(grade.notes);
  if (result.contains("score"))
    grade.score = result["score"].is_null() ? NAN : result["score"].get<double>();
  return grade;
}

v1::Error PythonReward::Failure(const Call& call, int response, const absl::Status& cause,
                                std::string_view traceback) const {
  const wire::ScoreRequest::PromptGroup& group = call.prompt();
  const bool late = absl::IsDeadlineExceeded(cause);
  v1::Error error = MakeError(
      PythonProcess::KindOf(cause, v1::Error::REWARD_FAILED),
      absl::StrCat(spec_.python(), " on row ", group.row(), ": ",
                   late ? "no result within " + absl::FormatDuration(DurationOf(spec_.timeout()))
                        : cause.message()),
      late ? "Raise the reward's `timeout`, bound its work, or raise `max_failures`."
           : "Fix the reward, have it return None to leave a sample unscored, or raise "
             "`max_failures`.");
  if (error.kind() == v1::Error::OUT_OF_MEMORY)
    error.set_hint("Bound the memory that the reward uses on a response like this one.");
  if (error.kind() == v1::Error::WORKER_FROZEN) error.set_hint("Find who sent it SIGSTOP.");
  AddEvidence(error, "row", group.row());
  AddEvidence(error, "response", group.responses(call.first + response).text());
  if (!traceback.empty()) AddEvidence(error, "traceback", traceback);
  return error;
}

}  // namespace rankherd
