// This file chooses the groups that a step trains on, among those that are in flight.
#pragma once

#include <optional>
#include <span>
#include <vector>

namespace rankherd {

struct GroupInFlight {
  // The last step that may train on the group.
  int due = 0;
  bool ready = false;
};

// Returns the indices, in rising order, of `count` ready groups for `step`. The groups that are due
// soonest go first. A group that is not ready is passed over, unless later steps, which take
// `per_step` groups each, could then not train on every group in time. Returns nullopt if the step
// has to wait for more groups.
std::optional<std::vector<size_t>> ChooseGroups(std::span<const GroupInFlight> groups, int step,
                                                int count, int per_step);

}  // namespace rankherd
