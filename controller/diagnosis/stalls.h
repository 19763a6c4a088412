// What only a deadline can tell: silence, stillness, and a network that carries nothing.
#pragma once

#include <optional>

#include "controller/diagnosis/verdict.h"
#include "controller/diagnosis/wait_graph.h"

namespace rankherd {

std::optional<Verdict> FindLostNode(const JobRecord& job);

// Only time in which some other process of the job ran counts.
std::optional<Verdict> FindFrozen(const JobRecord& job, const WaitGraph& graph);

// A process that waits for nobody, and has been still past its deadline.
std::optional<Verdict> FindHung(const JobRecord& job, const WaitGraph& graph);

// A collective that all have entered, or a job in which everyone waits for somebody else's message.
std::optional<Verdict> FindNetworkStall(const JobRecord& job, const WaitGraph& graph);

// Adds what the inquest's probes have found. With nodes that cannot reach each other, the verdict
// becomes a NETWORK_FAULT of their processes.
void AddNetworkEvidence(Verdict& verdict, const JobRecord& job);

}  // namespace rankherd
