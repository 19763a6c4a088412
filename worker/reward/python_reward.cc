#include "worker/reward/python_reward.h"

#include <cmath>
#include <utility>

#include "common/durations.h"
#include "common/log.h"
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

void PythonReward::Begin(const std::shared_ptr<const wire::ScoreRequest>& request, int tolerated) {
  const absl::MutexLock lock(mutex_);
  int place = 0;
  for (int group = 0; group < request->groups_size(); ++group) {
    const int size = request->groups(group).responses_size();
    const int count = form_.takes_groups ? size : 1;
    for (int first = 0; first < size; first += count)
      queue_.push_back({request, group, first, count, place + first});
    place += size;
  }
  open_calls_ = static_cast<int>(queue_.size());
  const int workers = static_cast<int>(threads_.size());
  const int even_share = (open_calls_ + workers - 1) / workers;
  calls_at_once_ = form_.is_async ? std::max(1, std::min(spec_.concurrency(), even_share)) : 1;
  tolerated_ = tolerated;
  grades_.assign(place, {});
}

void PythonReward::Abandon() {
  const absl::MutexLock lock(mutex_);
  open_calls_ -= static_cast<int>(std::exchange(queue_, {}).size());
}

std::vector<Grade> PythonReward::Finish() {
  const absl::MutexLock lock(mutex_);
  while (open_calls_ > 0) {
    const DeclaredWait wait(
        DurationOf(config_.import_timeout()) + DurationOf(spec_.timeout()) + kTimeToReport,
        "scoring with " + spec_.python());
    const auto one_is_over = [this, open = open_calls_]()
                                 ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return open_calls_ < open; };
    mutex_.Await(absl::Condition(&one_is_over));
  }
  return std::move(grades_);
}

std::vector<PythonReward::Call> PythonReward::NextCalls() {
  const auto has_news = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return closed_ || !queue_.empty();
  };
  const absl::MutexLock lock(mutex_, absl::Condition(&has_news));
  std::vector<Call> calls;
  for (; !closed_ && !queue_.empty() && std::ssize(calls) < calls_at_once_; queue_.pop_front())
    calls.push_back(std::move(queue_.front()));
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
  for (std::vector<Call> calls = NextCalls(); !calls.empty(); calls = NextCalls()) {
    if (!host.ok() || !host->process.IsAlive()) host = Import();
    std::vector<Grade> grades = Run(host, calls);
    // A SIGKILL from outside says nothing about the responses, so the calls are retried once.
    if (host.ok() && host->process.WasKilledByAnother()) {
      RH_LOG(kWarning, "a process of ", spec_.python(),
             " was killed by SIGKILL; its calls are made again");
      host = Import();
      grades = Run(host, calls);
    }
    const absl::MutexLock lock(mutex_);
    for (const Grade& grade : grades) tolerated_ -= grade.failure ? 1 : 0;
    std::ranges::move(grades, grades_.begin() + calls.front().place);
    open_calls_ -= static_cast<int>(calls.size());
    if (tolerated_ < 0) open_calls_ -= static_cast<int>(std::exchange(queue_, {}).size());
  }
}

std::vector<Grade> PythonReward::Run(absl::StatusOr<Host>& host,
                                     const std::vector<Call>& calls) const {
  const wire::ScoreRequest& request = *calls.front().request;
  const TraceSpan span("row", std::to_string(request.groups(calls.front().group).row()));
  const absl::Duration timeout = DurationOf(spec_.timeout());
  nlohmann::json arguments = {{"timeout", absl::ToDoubleSeconds(timeout)},
                              {"progress",
                               {{"step", request.step()},
                                {"total_steps", request.total_steps()},
                                {"epochs_per_step", request.epochs_per_step()}}}};
  for (const Call& call : calls) {
    const wire::ScoreRequest::PromptGroup& group = request.groups(call.group);
    nlohmann::json& sent = arguments["calls"].emplace_back();
    sent["context"] = group.context_json();
    for (int i = call.first; i < call.first + call.count; ++i) {
      sent["texts"].push_back(group.responses(i).text());
      sent["tokens"].push_back(std::span(group.responses(i).tokens()));
    }
  }
  const absl::StatusOr<nlohmann::json> results =
      host.ok() ? host->process.Call("score", std::move(arguments),
                                     host->form.is_async ? timeout + kTimeToCancel : timeout)
                : host.status();

  std::vector<Grade> grades;
  for (const Call& call : calls) {
    for (int i = 0; i < call.count; ++i) {
      Grade& grade = grades.emplace_back();
      if (!results.ok()) {
        grade.failure =
            Failure(call, i, results.status(), host.ok() ? host->process.Traceback() : "");
        continue;
      }
      const nlohmann::json& result = results->at(grades.size() - 1);
      if (result.contains("raised")) {
        grade.failure =
            Failure(call, i, PythonProcess::FailureIn(result), result.value("traceback", ""));
        continue;
      }
      result["extras"].get_to(grade.extras);
      if (result.contains("score"))
        grade.score = result["score"].is_null() ? NAN : result["score"].get<double>();
    }
  }
  return grades;
}

v1::Error PythonReward::Failure(const Call& call, int response, const absl::Status& cause,
                                std::string_view traceback) const {
  const wire::ScoreRequest::PromptGroup& group = call.request->groups(call.group);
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
