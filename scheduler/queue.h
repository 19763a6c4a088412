// Decides which of the waiting jobs start.
//
// Jobs are in line by priority, and then by age. Nobody knows how long a job will run, so one may
// pass a job that waits for slots only in these two cases:
//
//  - It is harmless: the waiting job will fit as soon as those that did not pass it have ended.
//  - It has the same priority, and all that have so passed took fewer slots than the waiting one
//  needs.
//
// Hence gaps get filled, and yet only finitely many jobs of its priority or less can delay a job.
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
  // On a counter that RunningJob::started shares.
  int64_t submitted = 0;
};

struct WaitingJob {
  std::string id;
  PlaceInLine place;
  Demand demand;
  // Of the jobs that have passed it, and were not harmless.
  int64_t overtaken_slots = 0;
  // Set by ChooseJobsToStart().
  std::variant<Placement, NoPlacement> outcome = {};
};

struct RunningJob {
  PlaceInLine place;
  int64_t started = 0;
  const Placement* placement = nullptr;
};

// Puts `waiting` in line, and sets each job's outcome. `nodes` are in the order of their names.
void ChooseJobsToStart(std::vector<WaitingJob>& waiting, std::vector<RunningJob> running,
                       std::vector<NodeCapacity> nodes);

}  // namespace rankherd
