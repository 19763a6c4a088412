// This file decides which of the waiting jobs start.
//
// Jobs are ordered by priority, and then by age. Backfill cannot rely on run times, which are
// unknown. So a job may overtake a blocked job, which waits for slots, only in these two cases:
//
// - It is harmless: the blocked job will still fit once all jobs that did not overtake it have
//   ended.
// - It has the same priority, and the jobs that have overtaken under this second rule, itself
//   included, took fewer slots in total than the blocked job needs.
//
// Idle slots are thus filled without starvation: only finitely many jobs of the same or a lower
// priority can delay a job.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "scheduler/placement.h"

namespace rankherd {

struct PlaceInLine {
  bool IsBehind(const PlaceInLine& other) const {
    return priority != other.priority ? priority < other.priority : submitted > other.submitted;
  }

  int priority = 0;
  // The logical time of submission. It uses the same counter as RunningJob::started.
  int64_t submitted = 0;
};

struct WaitingJob {
  std::string id;
  PlaceInLine place;
  Demand demand;
  // The total slots of the jobs that have overtaken this one and may have delayed it.
  int64_t overtaken_slots = 0;
  // The job's placement, or the reason why it still waits. ChooseJobsToStart() sets it.
  std::variant<Placement, NoPlacement> outcome = {};
};

struct RunningJob {
  PlaceInLine place;
  int64_t started = 0;
  const Placement* placement = nullptr;
};

// Sorts `waiting` into queue order, and sets each job's outcome. `nodes` must be sorted by name.
void ChooseJobsToStart(std::vector<WaitingJob>& waiting, std::vector<RunningJob> running,
                       std::vector<NodeCapacity> nodes);

}  // namespace rankherd
