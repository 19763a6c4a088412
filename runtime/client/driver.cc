#include "rankherd/driver.h"

#include <algorithm>
#include <atomic>

#include "absl/time/clock.h"
#include "common/log.h"
#include "common/os/process.h"
#include "common/status.h"
#include "common/text.h"
#include "rankherd/progress.h"
#include "runtime/agent_link.h"
#include "runtime/client/connected_gang.h"
#include "runtime/client/reply_set.h"
#include "runtime/exception.h"

namespace rankherd {
namespace {

Attempt AttemptOf(const wire::Assignment& assignment) {
  Attempt attempt = {assignment.attempt(), assignment.faulted_step(),
                     absl::Now() - absl::Milliseconds(assignment.elapsed_ms())};
  if (assignment.has_last_error()) attempt.last_error = assignment.last_error();
  return attempt;
}

class LinkedJob final : public Job {
 public:
  explicit LinkedJob(AgentLink& link) : link_(link), attempt_(AttemptOf(link.assignment())) {}

  const std::string& id() const override { return link_.assignment().job(); }
  const std::string& argument() const override { return link_.assignment().argument(); }

  absl::StatusOr<Gang> Spawn(const GangOptions& options) override {
    wire::Request request;
    wire::SpawnGang& spawn = *request.mutable_spawn_gang();
    spawn.set_name(options.name);
    spawn.set_program(options.program);
    spawn.set_slotless_size(options.slotless_size);
    spawn.set_reservation(options.reservation);
    spawn.set_spread(options.spread);
    spawn.set_slots(options.slots);
    if (options.max_restarts) spawn.set_max_restarts(*options.max_restarts);
    RH_ASSIGN(const wire::Response response, link_.Ask(request));
    const Gang gang = ConnectGang(options.name, response.gang_ready(), link_.assignment());
    const absl::MutexLock lock(mutex_);
    return gangs_.emplace_back(gang);
  }

  absl::StatusOr<Gang> GangOf(std::string_view role) const override {
    const absl::MutexLock lock(mutex_);
    std::vector<Gang> hosts;
    std::ranges::copy_if(gangs_, std::back_inserter(hosts),
                         [&](const Gang& gang) { return gang.hosts(role); });
    if (hosts.size() == 1) return hosts.front();
    if (hosts.empty()) return absl::NotFoundError(absl::StrCat("no gang has a role '", role, "'"));
    return absl::FailedPreconditionError(absl::StrCat("gangs '", hosts[0].name(), "' and '",
                                                      hosts[1].name(), "' both have a role '", role,
                                                      "'; ask one with Gang::Find()"));
  }

  absl::Status CreateGroups(
      const std::map<std::string, std::vector<GroupMember>>& groups) override {
    if (groups.empty()) return absl::OkStatus();
    wire::Request request;
    for (const auto& [name, members] : groups) {
      wire::CreateGroup& group = *request.mutable_create_groups()->add_groups();
      group.set_name(name);
      for (const GroupMember& member : members) {
        wire::CreateGroup::Member& entry = *group.add_members();
        entry.set_gang(member.gang);
        entry.set_rank(member.rank);
      }
    }
    return link_.Ask(request).status();
  }

  void SetPhase(int step, std::string_view phase) override {
    ReportProgress();
    wire::Report report;
    report.mutable_phase()->set_step(step);
    report.mutable_phase()->set_name(ValidUtf8(phase));
    link_.Send(report);
  }

  void FinishStep(const v1::StepReport& step) override {
    ReportProgress();
    if (attempt_.number > 0 && !recovered_)
      ReportRecovered(step.step() - 1, "the driver's own state");
    RH_LOG(kInfo, "finished step ", step.step(), " of ", step.total_steps());
    wire::Report report;
    *report.mutable_note()->mutable_step() = step;
    link_.Send(report);
  }

  void Say(std::string_view line) override {
    if (line.starts_with("warning: ")) {
      RH_LOG(kWarning, line);
    } else {
      RH_LOG(kInfo, line);
    }
    wire::Report report;
    report.mutable_note()->set_text(ValidUtf8(line));
    link_.Send(report);
  }

  void ShowProgress(std::string_view line) override {
    wire::Report report;
    report.mutable_note()->set_transient(ValidUtf8(line));
    link_.Send(report);
  }

  void SetWaitingFor(std::string_view what) override {
    wire::Report report;
    report.set_waiting_for(ValidUtf8(what));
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
    recovered_ = true;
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
  std::atomic<bool> recovered_ = false;
  mutable absl::Mutex mutex_;
  std::vector<Gang> gangs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

int RunDriver(const std::function<absl::Status(Job&)>& run) {
  AgentLink* const link = AgentLink::OpenAs(AgentLink::Part::kDriver);
  if (link == nullptr) return 2;
  RaiseOpenFileLimit();
  CountAsCaller();
  LinkedJob job(*link);
  absl::Status result;
  const absl::Status thrown = Catch([&] { result = run(job); });
  result.Update(thrown);
  std::fflush(nullptr);  // The process may be killed as soon as it sends the report below.
  if (!result.ok()) {
    link->ReportFault(result);
    return 1;
  }
  wire::Report report;
  if (job.resumable()) {
    report.set_resumable(true);
  } else {
    report.set_succeeded(true);
  }
  link->Send(report);
  return 0;
}

}  // namespace rankherd
