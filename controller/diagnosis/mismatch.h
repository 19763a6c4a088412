// This file detects ranks that can never get past each other: mismatched collectives and
// deadlocks. Each finding is proved from the ranks' state, not guessed from a lack of progress.
#pragma once

#include <optional>

#include "controller/diagnosis/verdict.h"
#include "controller/diagnosis/wait_graph.h"

namespace rankherd {

struct Mismatch {
  Verdict verdict;
  // Whether the ranks entered the collective with different arguments. If this is false, some ranks
  // only returned without entering it, which a fault on those ranks could also explain.
  bool records_differ = false;
};

// Finds a collective that ranks have entered with different operations or tensors, or that some
// ranks skipped by returning from the gang call in which the others started it.
std::optional<Mismatch> FindMismatch(const WaitGraph& graph);

// Finds a cycle in the wait-for graph. The cycle is either among workers, or passes through the
// driver: the driver waits for workers, which wait for an idle rank, which waits for the driver.
//
// Vitals are sampled at different moments, so a process counts only if it has made no progress for
// `stillness`. A driver that polls counts once no worker has made progress for `timeout`.
std::optional<Verdict> FindDeadlock(const WaitGraph& graph, absl::Duration stillness,
                                    absl::Duration timeout);

}  // namespace rankherd
