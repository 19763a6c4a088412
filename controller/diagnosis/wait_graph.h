// WaitGraph is a job's wait-for graph, which covers all of the job's groups and roles.
#pragma once

#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "controller/diagnosis/activity.h"

namespace rankherd {

// Edges do not join processes directly. They pass through gates, which are the points at which
// processes wait. So the graph stays linear in size when half of a large group waits for the rest.
class WaitGraph {
 public:
  // A list of indices into processes().
  using Indices = std::vector<int>;

  // A point at which processes wait: a collective, a group's rendezvous, or the start of a gang.
  struct Gate {
    std::string name;
    bool is_collective = false;
    Indices waiters = {};
    // The processes that have not yet arrived. If there are none, only the network can be keeping
    // the waiters waiting.
    Indices laggards = {};
  };

  // `job` must have a driver, and must outlive the graph, which keeps pointers into it.
  explicit WaitGraph(const JobRecord& job);

  const Processes& processes() const { return processes_; }
  Processes At(const Indices& indices) const;
  ProcessState process_state(int index) const { return process_states_[index]; }
  const std::vector<Gate>& gates() const { return gates_; }

  // Returns the lane's participants: all of its group in rank order, or the sender and the receiver
  // of a point-to-point lane. The result is empty if the group has since been rebuilt.
  Indices MembersOf(const wire::Lane& lane) const;
  // Returns `member`'s own state of the same lane, or null if it has started nothing in that lane.
  const wire::Lane* ViewOf(int member, const wire::Lane& lane) const;

  // Returns whether no call or reply is in flight between the driver and any worker.
  bool IsQuiet() const;
  // Returns the workers that have received a call and have not yet replied to it.
  Indices BusyWorkers() const;

  // Returns the graph in a form for display, with an entry for each gate and one for the waiting
  // between the driver and its workers. Gates beyond a limit are merged into one entry.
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

// The index of the driver in WaitGraph::processes().
inline constexpr int kDriverIndex = 0;

// Returns a sentence for each wait that says who waits for whom, and where.
std::vector<std::string> DescribeWaits(const std::vector<v1::Wait>& waits);

}  // namespace rankherd
