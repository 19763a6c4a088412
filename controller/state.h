// All that the controller knows, as plain data.
//
//   PENDING ──placed──▶ RUNNING ──driver succeeds──▶ SUCCEEDED
//      │                   ├─────first fault──────▶ FAILED
//      └───────────────────┴─────cancel───────────▶ CANCELLED
//
// A job that has ended is "settled" once its last process is reaped. Only then are its slots free.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "rankherd/wire/control.pb.h"
#include "scheduler/placement.h"

namespace rankherd {

inline constexpr std::string_view kDriverRole = "driver";

// In order of submission.
using JobNumber = int64_t;
using ProcessId = int64_t;

struct NodeRecord {
  bool connected = true;
  std::string device;
  // The job that holds each slot, or 0.
  std::vector<JobNumber> slots;
};

struct ProcessRecord {
  std::string gang;
  int rank = 0;
  Seat seat;
  int pid = 0;
  std::string address = {};
  wire::Activity activity = {};
  // It has reported a fault, so its exit is no news.
  bool faulted = false;
  bool gone = false;
};

struct GangRecord {
  // By rank.
  std::vector<ProcessId> processes;
  std::string device;
  // The driver's request, which is answered when `starting` reaches 0.
  int64_t request = 0;
  int starting = 0;
};

struct GroupRecord {
  struct Arrival {
    int64_t request = 0;
    std::string data;
  };

  int64_t epoch = 0;
  // By rank.
  std::vector<ProcessId> members;
  // The all-gather under way, and who has arrived in it, by rank.
  int64_t round = 0;
  std::map<int, Arrival> arrivals = {};
};

enum class JobState : uint8_t { kPending, kRunning, kSucceeded, kFailed, kCancelled };

struct JobRecord {
  // An error that another's fault may have caused. It stands if no such fault shows by `deadline`.
  struct Suspicion {
    v1::Error error;
    absl::Time deadline;
  };

  bool ended() const { return state != JobState::kPending && state != JobState::kRunning; }
  bool settled() const { return ended() && live_processes == 0; }

  JobNumber number = 0;
  std::string id;
  wire::Submission submission;
  JobState state = JobState::kPending;
  std::string waiting_for;
  Placement placement;

  ProcessId driver = 0;
  std::map<ProcessId, ProcessRecord> processes;
  int live_processes = 0;
  std::map<std::string, GangRecord> gangs;
  std::map<std::string, GroupRecord> groups;

  wire::Phase phase;
  int finished_steps = 0;
  int total_steps = 0;
  // The latest notes, and how many came before them.
  std::deque<wire::Note> notes;
  int64_t dropped_notes = 0;

  std::string error_file;
  std::optional<Suspicion> suspicion;
  std::optional<v1::Error> error;
};

struct ClusterState {
  std::map<std::string, NodeRecord> nodes;
  std::map<JobNumber, JobRecord> jobs;
  // Of live processes only, so whatever comes from any other is dropped.
  std::map<ProcessId, JobNumber> job_of_process;
  // The last job number, process id or epoch given out.
  int64_t last_id = 0;
};

}  // namespace rankherd
