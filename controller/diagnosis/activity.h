// This file classifies what a process is doing from its vitals alone, and describes that in words.
#pragma once

#include <string>
#include <vector>

#include "common/observer_clock.h"
#include "controller/core/state.h"

namespace rankherd {

using Processes = std::vector<const ProcessRecord*>;

inline constexpr absl::Duration kSuspectAfter = absl::Seconds(5);

enum class ProcessState : uint8_t {
  kDead,
  // The process is stopped by a signal, has no heartbeat, or is exiting. Its other vitals are
  // stale.
  kSilent,
  kStarting,
  // The process has work to do, and is not waiting for another process.
  kRunning,
  kInCollective,
  kAskingController,
  // The process is a driver that is waiting for replies from its workers.
  kAwaitingReplies,
  // The process is a worker that has no call to run.
  kIdle,
};

ProcessState ProcessStateOf(const ProcessRecord& process);

inline bool IsAlive(const ProcessRecord& process) {
  return !process.exited && !process.written_off && !process.gone;
}
inline absl::Duration TimeSinceProgress(const ProcessRecord& process) {
  return absl::Milliseconds(process.vitals.still_ms());
}

// Returns whether the lane's oldest unfinished collective blocks the process. (A lane is the
// sequence of one group's collectives, or of the sends between two ranks.) A collective on a CUDA
// stream counts even if the process has not waited for it, because a kernel that spins waiting for
// its peers can block any CUDA call.
inline bool IsBlockedOn(const wire::Lane& lane) {
  return lane.reached() > lane.completed() && (lane.awaited() || lane.on_stream());
}

// Returns whether the process has been silent, or has run without progress, for kSuspectAfter. The
// limit on progress is kLongWait instead while the process is starting or is in a declared wait.
bool IsSuspect(const ProcessRecord& process);

// Returns whether the job has several processes, all of them are silent, and nothing has failed.
// That means that a user or a batch scheduler has suspended the job, which is not a fault.
bool IsSuspended(const JobRecord& job);

// Returns the actor that is running in the process, or that ran there most recently.
v1::ActorRef ActingActor(const ProcessRecord& process);
// Returns the actors that the process hosts, in the order of their creation. A process that hosts
// none yet is listed as one actor whose role is the gang's name.
std::vector<v1::ActorRef> ActorsOf(const ProcessRecord& process);

// Returns a compact list of the processes' current actors, such as "policy/0-2".
std::string Names(const Processes& processes);
// Returns the processes as the subject of a sentence, such as "policy/1 on n0 (pid 4242)" or
// "policy/8-15 on n2: each".
std::string Subject(const Processes& processes);
// Returns a phrase to follow Subject(), such as "has made no progress for 12s in backward".
std::string DescribeActivity(const ProcessRecord& process);

// Returns a collective's name, such as "all_reduce #12 of policy.dp (layer.1.grad)".
std::string Describe(const wire::CollectiveRecord& record);
// Returns a line for each of a process's recent collectives, oldest first. A line shows the
// collective's tensor, and whether it is enqueued, under way or completed.
std::vector<std::string> DescribeRing(const wire::ProcessFindings& findings);

}  // namespace rankherd
