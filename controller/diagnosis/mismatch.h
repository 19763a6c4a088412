// Ranks that can never get past each other. Each finding is a proof, and involves no timeout.
#pragma once

#include <optional>

#include "controller/diagnosis/verdict.h"
#include "controller/diagnosis/wait_graph.h"

namespace rankherd {

struct Mismatch {
  Verdict verdict;
  // False if the only difference is that some have returned, which a failure there would explain.
  bool records_differ = false;
};

// Ranks have different records for one collective, or have returned from the gang call in which the
// others started it.
std::optional<Mismatch> FindMismatch(const WaitGraph& graph);

// A cycle of waits: among workers, or through a driver that waits for them while the rank that they
// wait for is idle. Vitals are read at different moments, so only processes that have been still
// for `stillness` count. A driver that polls counts once all workers have been still for
// `patience`.
std::optional<Verdict> FindDeadlock(const WaitGraph& graph, absl::Duration stillness,
                                    absl::Duration patience);

}  // namespace rankherd
