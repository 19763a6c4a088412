#include "rankherd/driver.h"

#include <atomic>

#include "absl/time/clock.h"
#include "client/connected_gang.h"
#include "client/reply_set.h"
#include "common/agent_link.h"
#include "common/exception.h"
#include "common/log.h"
#include "common/process.h"
#include "common/status.h"
#include "common/text.h"
#include "rankherd/progress.h"

namespace rankherd {
namespace {

class LinkedJob final : public Job {
 public:
  explicit LinkedJob(AgentLink& link)
      : link_(link),
        attempt_{link.assignment().attempt(), link.assignment().faulted_step(),
                 absl::Now() - absl::Milliseconds(link.assignment().elapsed_ms())} {}

  const std::string& id() const override { return link_.assignment().job(); }
  const std::string& argument() const override { return link_.assignment().argument(); }

  absl::StatusOr<Gang> Spawn(const GangOptions& options) override {
    wire::Request request;
    request.mutable_spawn_gang()->set_name(options.name);
    request.mutable_spawn_gang()->set_program(options.program);
    request.mutable_spawn_gang()->set_slotless_size(options.slotless_size);
    RH_ASSIGN(const wire::Response response, link_.Ask(request));
    return ConnectGang(options.name, response.gang_ready(), link_.assignment());
  }

  absl::Status CreateGroup(std::string_view name,
                           const std::vector<GroupMember>& members) override {
    wire::Request request;
    request.mutable_create_group()->set_name(name);
    for (const GroupMember& member : members) {
      wire::CreateGroup::Member& entry = *request.mutable_create_group()->add_members();
      entry.set_gang(member.gang);
      entry.set_rank(member.rank);
    }
    return link_.Ask(request).status();
  }

  void SetPhase(int step, std::string_view phase) override {
    ReportProgress();
    wire::Report report;
    report.mutable_phase()->set_step(step);
    report.mutable_phase()->set_name(phase);
    link_.Send(report);
  }

  void FinishStep(const v1::StepReport& step) override {
    ReportProgress();
    Log("finished step ", step.step(), " of ", step.total_steps());
    wire::Report report;
    *report.mutable_note()->mutable_step() = step;
    link_.Send(report);
  }

  void Say(std::string_view line) override {
    Log(line);
    wire::Report report;
    report.mutable_note()->set_text(ValidUtf8(line));
    link_.Send(report);
  }

  void ShowProgress(std::string_view line) override {
    wire::Report report;
    report.mutable_note()->set_transient(ValidUtf8(line));
    link_.Send(report);
  }

  void RecordErrorsIn(std::string_view path) override {
    wire::Report report;
    report.set_error_file(path);
    link_.Send(report);
  }

  absl::Status CheckVisible(std::string_view path) override {
    wire::Request request;
    request.set_check_path(path);
    return link_.Ask(request).status();
  }

  const std::string& node() const override { return link_.assignment().node(); }
  const std::string& scratch_folder() const override { return link_.assignment().scratch_folder(); }

  bool stop_requested() const override { return AgentLink::winding_down(); }
  void MarkResumable() override { resumable_ = true; }
  bool resumable() const { return resumable_; }

  const Attempt& attempt() const override { return attempt_; }

  void ReportRecovered(int step, std::string_view source) override {
    wire::Report report;
    report.mutable_recovered()->set_step(step);
    report.mutable_recovered()->set_source(ValidUtf8(source));
    link_.Send(report);
  }

  void ReportCheckpoint() override {
    wire::Report report;
    report.set_checkpointed(true);
    link_.Send(report);
  }

 private:
  AgentLink& link_;
  const Attempt attempt_;
  std::atomic<bool> resumable_ = false;
};

}  // namespace

int RunDriver(const std::function<absl::Status(Job&)>& run) {
  InitProcess();
  RaiseOpenFileLimit();
  const absl::StatusOr<AgentLink*> link = AgentLink::Open();
  if (!link.ok()) {
    Log(link.status().message());
    return 2;
  }
  CountAsCaller();
  LinkedJob job(**link);
  absl::Status result;
  const absl::Status thrown = Catch([&] { result = run(job); });
  result.Update(thrown);
  std::fflush(nullptr);  // The report below ends this process.
  if (!result.ok()) {
    (*link)->ReportFault(result);
    return 1;
  }
  wire::Report report;
  if (job.resumable()) {
    report.set_resumable(true);
  } else {
    report.set_succeeded(true);
  }
  (*link)->Send(report);
  return 0;
}

}  // namespace rankherd
