// What one process is doing, judged by its vitals alone, and the words for it.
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
  // It is stopped, has no heartbeat, or is dying. Whatever else its vitals say is of the past.
  kSilent,
  kStarting,
  // It has work, and waits for no other process.
  kRunning,
  kInCollective,
  kAskingController,
  // A driver.
  kAwaitingReplies,
  // A worker with no call.
  kIdle,
};

ProcessState ProcessStateOf(const ProcessRecord& process);

inline bool IsAlive(const ProcessRecord& process) {
  return !process.exited && !process.written_off && !process.gone;
}
inline absl::Duration Stillness(const ProcessRecord& process) {
  return absl::Milliseconds(process.vitals.still_ms());
}

// Whether the process is held by the lane's oldest collective. On a stream it need not have asked
// to wait: a kernel that spins for its peers can hold up any call to CUDA.
inline bool Blocks(const wire::Lane& lane) {
  return lane.reached() > lane.completed() && (lane.awaited() || lane.on_stream());
}

// It has been silent, or has run without progress, for kSuspectAfter. While it starts, or is in a
// wait that it has declared, that takes kLongWait.
bool IsSuspect(const ProcessRecord& process);

// The job has several processes, and all are silent. That is a user's or a scheduler's doing, and
// no fault.
bool IsSuspended(const JobRecord& job);

// The actor that runs in the process, or ran last.
v1::ActorRef ActingActor(const ProcessRecord& process);
// All that it hosts, in the order of their creation. Until it hosts one, it goes by its gang's
// name.
std::vector<v1::ActorRef> ActorsOf(const ProcessRecord& process);

// "policy/0-2".
std::string Names(const Processes& processes);
// "policy/1 on n0 (pid 4242)", or "policy/8-15 on n2: each".
std::string Subject(const Processes& processes);
// "has made no progress for 12s in backward".
std::string Doing(const ProcessRecord& process);

// "all_reduce #12 of policy.dp (layer.1.grad)".
std::string Describe(const wire::CollectiveRecord& record);
// Each with its tensor and how far it has come, the oldest first.
std::vector<std::string> DescribeRing(const wire::ProcessFindings& findings);

}  // namespace rankherd
