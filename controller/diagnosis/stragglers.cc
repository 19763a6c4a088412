#include "controller/diagnosis/stragglers.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "controller/diagnosis/activity.h"
#include "runtime/vitals_page.h"

namespace rankherd {
namespace {

constexpr int64_t kBucketSeconds = 10;
// Some rank is always the last to finish. A rank is a straggler only if the time for which it held
// up its gang exceeds its peers' mean both by this many seconds and by this ratio.
constexpr double kLeastExcessSeconds = 4;
constexpr double kLeastRatio = 1.5;

size_t BucketOf(absl::Time time) {
  return absl::ToUnixSeconds(time) / kBucketSeconds %
         std::tuple_size_v<decltype(ProcessRecord::held_up)>;
}

// Returns the ranks that are still working on a gang call that the other ranks have finished or are
// blocked in. The result is empty if more than half of the gang is still working.
std::vector<ProcessRecord*> RanksHoldingUpGang(JobRecord& job, const GangRecord& gang) {
  std::vector<ProcessRecord*> working;
  int64_t finished_by_idle = std::numeric_limits<int64_t>::max();
  for (const ProcessId id : gang.processes) {
    ProcessRecord& process = job.processes.at(id);
    const ProcessState process_state = ProcessStateOf(process);
    if (process_state == ProcessState::kRunning) working.push_back(&process);
    if (process_state == ProcessState::kIdle)
      finished_by_idle = std::min(finished_by_idle, process.vitals.returned_call());
  }
  if (2 * working.size() > gang.processes.size()) return {};
  std::erase_if(working, [&](const ProcessRecord* process) {
    return process->vitals.call() == 0 ||
           process->vitals.call() / kWholeGangCallStep > finished_by_idle / kWholeGangCallStep ||
           process->vitals.limit() == wire::Vitals::STARTUP;
  });
  return working;
}

double HeldUp(const ProcessRecord& process) {
  return std::reduce(process.held_up.begin(), process.held_up.end());
}

}  // namespace

void ChargeStragglers(JobRecord& job, absl::Time since, absl::Time now) {
  const size_t bucket = BucketOf(now);
  if (bucket != BucketOf(since)) {
    for (auto& [id, process] : job.processes) process.held_up[bucket] = 0;
  }
  for (const auto& [name, gang] : job.gangs) {
    for (ProcessRecord* process : RanksHoldingUpGang(job, gang)) {
      process->held_up[bucket] += static_cast<float>(absl::ToDoubleSeconds(now - since));
    }
  }
}

std::vector<std::pair<ProcessId, double>> FindStragglers(const JobRecord& job) {
  if (job.ended()) return {};
  std::vector<std::pair<ProcessId, double>> stragglers;
  for (const auto& [name, gang] : job.gangs) {
    if (gang.processes.size() < 2) continue;
    double total = 0;
    for (const ProcessId id : gang.processes) total += HeldUp(job.processes.at(id));
    for (const ProcessId id : gang.processes) {
      const double seconds = HeldUp(job.processes.at(id));
      const double usual = (total - seconds) / static_cast<double>(gang.processes.size() - 1);
      if (seconds >= usual + kLeastExcessSeconds && seconds >= usual * kLeastRatio)
        stragglers.emplace_back(id, seconds);
    }
  }
  return stragglers;
}

}  // namespace rankherd
