// This file implements JobRun, which gives a run folder and metrics logging to a driver that runs
// its own loop of steps.
#include <utility>

#include "absl/time/clock.h"
#include "rankherd/run.h"
#include "training/run/claimed_run.h"
#include "training/run/set_aside.h"
#include "training/start.h"
#include "training/step_report.h"

namespace rankherd {
namespace {

class OpenRun final : public WithRunInfo<JobRun> {
 public:
  using WithRunInfo::WithRunInfo;

  absl::Status FinishStep(int step, int total_steps, const Metrics& metrics) override {
    if (step <= last_step_) {
      return absl::FailedPreconditionError(
          absl::StrCat("step ", step, " cannot follow step ", last_step_));
    }
    if (std::exchange(last_step_, step) == 0) RH_TRY(BeginAt(step));
    RH_TRY(run().log.AddMetrics(WithStep(step, metrics)));
    v1::StepReport report;
    ShowFirstMetrics(metrics, report);
    const absl::Time now = absl::Now();
    eta_.Stamp(step, total_steps, now - std::exchange(last_finished_, now), report);
    run().job.FinishStep(report);
    return absl::OkStatus();
  }

  absl::Status Close() override {
    RH_TRY(run().log.CatchUp());
    run().log.Close();
    return absl::OkStatus();
  }

 private:
  absl::Status BeginAt(int step) {
    stored::Checkpoint before;
    before.set_step(step - 1);
    if (run().request.resume() && run().job.attempt().number == 0) {
      const absl::StatusOr<std::string> moved = SetAsideLaterLines(run().folder.path(), step - 1);
      RH_TRY(StorageFailure(moved.status()));
      if (!moved->empty()) run().job.Say(*moved);
    }
    RH_TRY(run().BeginPeriod(step));
    RH_TRY(run().history.MakeCurrent());
    return run().log.Begin(before);
  }

  EtaEstimator eta_;
  int last_step_ = 0;
  absl::Time last_finished_ = absl::Now();
};

}  // namespace

absl::StatusOr<std::unique_ptr<JobRun>> OpenJobRun(Job& job, ReceivedRun received) {
  RH_ASSIGN(auto run, ClaimedRun::Claim(job, std::move(received)));
  return std::make_unique<OpenRun>(std::move(run));
}

absl::StatusOr<std::unique_ptr<JobRun>> JobRun::Open(Job& job) {
  absl::StatusOr<ReceivedRun> received = ReceiveRun(job);
  auto run = received.ok() ? OpenJobRun(job, *std::move(received)) : received.status();
  if (!run.ok()) return ConcludeFailedStart(job, run.status());
  return run;
}

}  // namespace rankherd
