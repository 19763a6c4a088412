// cluster_tests plays two parts. Run by hand, it starts a cluster and submits jobs whose driver is
// this same program. As a driver, it runs the scenario that its job's argument names; one of those
// is every test whose name starts with "InDriver", and another those with "InMesh".
#pragma once

#include <string>
#include <vector>

#include "rankherd/driver.h"

namespace rankherd {

// A job reserves slots for one of these two gangs.
inline constexpr int kTrioSize = 3;
inline constexpr std::string_view kWideGang = "wide";
inline constexpr int kWideSize = 16;

// In a driver only.
Job& ThisJob();
// Spawned on first use.
const Gang& Trio();
std::vector<GroupMember> TrioRanks(int count);

// Defined in scenarios.cc.
absl::Status RunScenario(const std::string& scenario);

}  // namespace rankherd
