// This file chooses the groups that a step trains on, among those that are in flight.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace rankherd {

struct GroupInFlight {
  // The last step that may train on the group.
  int due = 0;
  bool ready = false;
  // The pass over the data that the group's prompt belongs to.
  int64_t epoch = 0;
};

// Returns the indices, in rising order, of `count` ready groups for `step`. `groups` must be in the
// order of their launch, and the oldest go first. A group that is not ready is passed over, but not
// for one of a later epoch, and not if later steps, which take `per_step` groups each, could then
// not train on every group in time. Returns nullopt if the step has to wait for more groups.
std::optional<std::vector<size_t>> ChooseGroups(std::span<const GroupInFlight> groups, int step,
                                                int count, int per_step);

}  // namespace rankherd
