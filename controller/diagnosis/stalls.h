// This file detects the failures that only a timeout can reveal: lost nodes, frozen processes, hung
// processes and network stalls.
#pragma once

#include <optional>

#include "controller/diagnosis/verdict.h"
#include "controller/diagnosis/wait_graph.h"

namespace rankherd {

std::optional<Verdict> FindLostNode(const JobRecord& job);

// Finds processes that have been stopped or without a heartbeat for too long. Only time in which
// another process of the job was running counts, so suspending the whole job is not an error.
std::optional<Verdict> FindFrozen(const JobRecord& job, const WaitGraph& graph);

// Finds processes that are not waiting for another process, but have made no progress for longer
// than their timeout.
std::optional<Verdict> FindHung(const JobRecord& job, const WaitGraph& graph);

// Finds a stall that points to the network: a collective that all ranks have entered but that does
// not finish, a job in which every process waits for a message, or workers that no call reaches.
std::optional<Verdict> FindNetworkStall(const JobRecord& job, const WaitGraph& graph);

// Adds the results of the inquest's network probes to the verdict. If some nodes cannot reach each
// other, the verdict becomes a NETWORK_FAULT that blames the processes on the worst-hit nodes.
void AddNetworkEvidence(Verdict& verdict, const JobRecord& job);

}  // namespace rankherd
