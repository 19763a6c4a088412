// Times the controller's diagnosis of a job of 16,384 ranks, from their vitals to the finished
// error.
#include "controller/diagnosis/diagnosis.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <functional>
#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "controller/diagnosis/faults.h"
#include "controller/diagnosis/wait_graph.h"

namespace rankherd {
namespace {

constexpr int kRanks = 16384;
constexpr int kRanksPerNode = 8;
constexpr int kVictim = 11111;
constexpr int kRepeats = 21;

ProcessRecord& Rank(JobRecord& job, int rank) { return job.processes.at(rank + 2); }

void Join(JobRecord& job, ProcessRecord& process, const std::string& name) {
  GroupRecord& group = job.groups[name];
  if (group.epoch == 0) group.epoch = std::ssize(job.groups);
  group.members.push_back(process.id);
  wire::Lane& lane = *process.vitals.add_lanes();
  lane.set_epoch(group.epoch);
  lane.set_started(7);
  lane.set_reached(7);
  lane.set_completed(7);
}

void Enter(ProcessRecord& process, int lane_index, uint64_t digest = 1) {
  wire::Lane& lane = *process.vitals.mutable_lanes(lane_index);
  lane.set_started(8);
  lane.set_reached(8);
  lane.set_awaited(true);
  lane.mutable_oldest()->set_sequence(8);
  lane.mutable_oldest()->set_digest(digest);
  *lane.mutable_unagreed() = lane.oldest();
}

// Each rank is in the group of its node (lane 0), in one across the nodes (lane 1), and in that of
// all (lane 2).
JobRecord RunningJob(int64_t still_ms) {
  JobRecord job;
  job.driver = 1;
  for (int rank = -1; rank < kRanks; ++rank) {
    ProcessRecord& process =
        job.processes[rank + 2] = {.id = rank + 2,
                                   .gang = rank < 0 ? "driver" : "policy",
                                   .rank = std::max(rank, 0),
                                   .seat = {.node = absl::StrCat("n", rank / kRanksPerNode)},
                                   .pid = 1,
                                   .address = "somewhere"};
    process.vitals.set_awake(true);
    process.vitals.set_still_ms(still_ms);
    process.vitals.set_calls(rank < 0 ? kRanks : 1);
    if (rank < 0) {
      process.vitals.set_wait(wire::Vitals::REPLIES);
      continue;
    }
    process.roles = {"policy", "reference", "rollout"};
    Join(job, process, absl::StrCat("tp.", rank / kRanksPerNode));
    Join(job, process, absl::StrCat("dp.", rank % kRanksPerNode));
    Join(job, process, "all");
  }
  return job;
}

// Returns whether the error was of that kind, with that many culprit processes.
bool Measure(std::string_view name, v1::Error::Kind kind, size_t culprits, int64_t still_ms,
             const std::function<void(JobRecord&, ProcessRecord&)>& arrange) {
  JobRecord job = RunningJob(still_ms);
  for (int rank = 0; rank < kRanks; ++rank) arrange(job, Rank(job, rank));
  std::vector<double> milliseconds(kRepeats);
  bool right = false;
  for (double& taken : milliseconds) {
    const absl::Time start = absl::Now();
    const std::optional<Verdict> verdict = Diagnose(job, ObserverClock());
    if (verdict) job.waits = WaitGraph(job).Waits();
    const v1::Error error = verdict ? CompleteError(*verdict, job) : v1::Error();
    taken = absl::ToDoubleMilliseconds(absl::Now() - start);
    right = error.kind() == kind && (verdict ? verdict->culprits.size() : 0) == culprits;
  }
  std::ranges::sort(milliseconds);
  std::cout << absl::StrFormat("%-42s median %5.1f ms, most %5.1f ms%s\n", name,
                               milliseconds[kRepeats / 2], milliseconds.back(),
                               right ? "" : "  WRONG VERDICT");
  return right;
}

bool MeasureAll() {
  const auto on_victims_node = [](const ProcessRecord& process) {
    return process.rank / kRanksPerNode == kVictim / kRanksPerNode;
  };
  const std::array results = {
      Measure("healthy, a third of the ranks waiting", v1::Error::KIND_UNSPECIFIED, 0, 0,
              [](JobRecord&, ProcessRecord& process) {
                if (process.rank % 3 == 0) Enter(process, process.rank % 2);
              }),
      Measure("one hangs, and all others wait for it", v1::Error::WORKER_HUNG, 1, 61'000,
              [&](JobRecord&, ProcessRecord& process) {
                if (process.rank != kVictim) Enter(process, on_victims_node(process) ? 0 : 1);
              }),
      Measure("one has another shape", v1::Error::COLLECTIVE_MISMATCH, 1, 0,
              [](JobRecord&, ProcessRecord& process) {
                Enter(process, 1, process.rank == kVictim ? 2 : 1);
              }),
      Measure("a cycle of waits across groups", v1::Error::COLLECTIVE_MISMATCH, 1, 1000,
              [](JobRecord&, ProcessRecord& process) {
                Enter(process, process.rank == kVictim ? 0 : 2);
              }),
      Measure("all crash alike", v1::Error::WORKER_CRASHED, kRanks, 0,
              [](JobRecord& job, ProcessRecord& process) {
                wire::Exit exit;
                exit.set_signal(SIGSEGV);
                process.exited = true;
                job.faults.push_back(ExitFault(process, exit));
              }),
  };
  return std::ranges::count(results, false) == 0;
}

}  // namespace
}  // namespace rankherd

int main() { return rankherd::MeasureAll() ? 0 : 1; }
