// cluster_tests plays two parts. Run by hand, it starts a cluster and submits jobs whose driver is
// this same program. As a driver, it runs the scenario that its job's argument names; one of those
// is every test whose name starts with "InDriver".
#pragma once

#include <string>
#include <vector>

#include "rankherd/driver.h"

namespace rankherd {

// Every job reserves these slots for gang "trio".
inline constexpr int kTrioSize = 3;

// In a driver only.
Job& ThisJob();
// Spawned on first use.
const Gang& Trio();
std::vector<GroupMember> TrioRanks(int count);

// Defined in scenarios.cc.
absl::Status RunScenario(const std::string& scenario);

}  // namespace rankherd
