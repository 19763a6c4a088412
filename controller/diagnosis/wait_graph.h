// Who waits for whom in a job, across its groups and roles.
#pragma once

#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "controller/diagnosis/activity.h"

namespace rankherd {

// Processes do not point at each other, but meet at gates. So the graph stays linear in size when
// half of a large group waits for the other half.
class WaitGraph {
 public:
  // Indices into processes().
  using Indices = std::vector<int>;

  // A collective, a group's rendezvous, or the start of a gang.
  struct Gate {
    std::string name;
    bool is_collective = false;
    Indices waiters = {};
    // Those that have yet to come. If there are none, only the network can be holding it.
    Indices laggards = {};
  };

  // Points into `job`, which has a driver.
  explicit WaitGraph(const JobRecord& job);

  const Processes& processes() const { return processes_; }
  Processes At(const Indices& indices) const;
  ProcessState process_state(int index) const { return process_states_[index]; }
  const std::vector<Gate>& gates() const { return gates_; }

  // The processes that take part in the lane, by rank. Empty if its group has since been built
  // anew.
  Indices MembersOf(const wire::Lane& lane) const;
  // That member's view of the same lane, or null if it has started nothing there.
  const wire::Lane* ViewOf(int member, const wire::Lane& lane) const;

  // No call or reply is on its way between the driver and a worker.
  bool IsQuiet() const;
  // Workers that have a call.
  Indices BusyWorkers() const;

  // One for each gate, and one for the driver.
  std::vector<v1::Wait> Waits() const;

 private:
  void AddCollectives();
  void AddControllerWaits(const JobRecord& job);

  Processes processes_;
  std::vector<ProcessState> process_states_;
  absl::flat_hash_map<ProcessId, int> index_of_;
  absl::flat_hash_map<int64_t, const GroupRecord*> group_of_epoch_;
  std::vector<Gate> gates_;
};

// The driver is the first of processes().
inline constexpr int kDriverIndex = 0;

// A sentence for each.
std::vector<std::string> DescribeWaits(const std::vector<v1::Wait>& waits);

}  // namespace rankherd
