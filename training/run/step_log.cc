#include "training/run/step_log.h"

#include "absl/time/clock.h"
#include "common/status.h"
#include "rankherd/progress.h"

namespace rankherd {
namespace {

constexpr size_t kMaxTableRows = 64;

}  // namespace

Metrics WithStep(int step, const Metrics& metrics) {
  Metrics line = {{"step", step}};
  if (!metrics.is_null()) line.update(metrics);
  line["step"] = step;
  return line;
}

std::string LineOf(const Metrics& metrics) {
  return metrics.dump(-1, ' ', false, Metrics::error_handler_t::replace) + "\n";
}

template <class Tracker>
void StepLog::GiveUpOnFailure(std::optional<Tracker>& tracker, const absl::Status& outcome) {
  if (outcome.ok()) return;
  tracker.reset();
  job_.Say(absl::StrCat("warning: ", outcome.message(), "; the job goes on without that tracker"));
}

void StepLog::CopyUnwrittenLinesTo(stored::Checkpoint& state) const {
  state.set_unwritten_metrics(metrics_);
  state.set_unwritten_samples(samples_);
}

absl::Status StepLog::Begin(const stored::Checkpoint& state) {
  step_ = state.step();
  metrics_ = state.unwritten_metrics();
  samples_ = state.unwritten_samples();
  // A job that is back at step 0 also repeats its validation before the first step.
  const int last_line = state.unvalidated_metrics().empty() && step_ > 0 ? step_ : step_ - 1;
  RH_TRY(folder_.CutBackTo(/*metrics_step=*/StepOf(metrics_).value_or(last_line + 1) - 1,
                           /*samples_step=*/StepOf(samples_).value_or(step_ + 1) - 1,
                           /*validation_step=*/last_line));
  if (!spec_.log().tensorboard()) return absl::OkStatus();
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "writing " + folder_.events_folder().string());
  absl::StatusOr<EventFile> events = EventFile::Create(folder_.events_folder(), last_line + 1);
  GiveUpOnFailure(events_, events.status());
  if (events.ok()) events_ = *std::move(events);
  return absl::OkStatus();
}

void StepLog::AddSamples(int step, const std::vector<Metrics>& samples,
                         const std::vector<Metrics>& few) {
  step_ = step;
  if (wandb_ && !few.empty()) GiveUpOnFailure(wandb_, wandb_->LogTable("samples", step, few));
  for (const Metrics& sample : spec_.log().samples() ? samples : few)
    samples_ += LineOf(WithStep(step, sample));
  // A failure is ignored here. AddMetrics() retries these lines, so each step counts only one
  // failure.
  WriteBufferedLines().IgnoreError();
}

absl::Status StepLog::AddValidation(int step, const std::vector<Metrics>& responses) {
  if (wandb_ && !responses.empty() && std::exchange(shown_validation_, step) != step) {
    const auto shown = std::span(responses).first(std::min(responses.size(), kMaxTableRows));
    GiveUpOnFailure(wandb_, wandb_->LogTable("validation", step, shown));
  }
  for (const Metrics& response : responses) validation_ += LineOf(WithStep(step, response));
  RH_TRY(Flush());
  return CatchUp();
}

absl::Status StepLog::AddMetrics(const Metrics& given) {
  // Secrets are redacted from the metrics' names, because a user's reward chooses some of the
  // names.
  Metrics metrics = Metrics::object();
  for (const auto& [name, value] : given.items()) metrics[redactor_.Redact(name)] = value;
  metrics_ += LineOf(metrics);
  RH_TRY(Flush());
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "writing " + folder_.events_folder().string());
  if (events_) GiveUpOnFailure(events_, events_->Add(metrics));
  if (wandb_) GiveUpOnFailure(wandb_, wandb_->Log(metrics));
  return absl::OkStatus();
}

absl::Status StepLog::CatchUp() {
  while (is_behind()) {
    absl::SleepFor(absl::Milliseconds(500));
    RH_TRY(Flush());
  }
  return absl::OkStatus();
}

void StepLog::Close() {
  if (wandb_) GiveUpOnFailure(wandb_, wandb_->Finish());
}

absl::Status StepLog::WriteBufferedLines() {
  if (!samples_.empty()) RH_TRY(folder_.AppendSamples(samples_));
  samples_.clear();
  if (!validation_.empty()) RH_TRY(folder_.AppendValidation(validation_));
  validation_.clear();
  if (!metrics_.empty()) RH_TRY(folder_.AppendMetrics(metrics_));
  metrics_.clear();
  return absl::OkStatus();
}

absl::Status StepLog::Flush() {
  absl::Status written = WriteBufferedLines();
  failures_ = written.ok() ? 0 : failures_ + 1;
  if (written.ok() || failures_ > spec_.checkpoint().max_retries() || !folder_.CheckOwner().ok())
    return written;
  v1::Error error = ErrorIn(written).value_or(v1::Error());
  error.set_step(step_);
  AddEvidence(error, "failures_in_a_row", failures_);
  folder_.RecordIncident(error);
  job_.Say(absl::StrCat("warning: ", error.summary(), "; it will be tried again"));
  return absl::OkStatus();
}

}  // namespace rankherd
