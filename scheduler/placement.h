// This file does gang scheduling: it places all of a job's gangs on nodes at once, or none of them.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <variant>
#include <vector>

namespace rankherd {

using Labels = std::map<std::string, std::string>;

struct NodeCapacity {
  std::string name;
  bool has_gpus = false;
  // The number of slots that are free, or that will be free when their jobs end.
  int slots = 0;
  // The indices of the slots that are free now, in ascending order.
  std::vector<int> free_slots;
  Labels labels = {};
  // The number of slots that are quarantined or held by a stuck process. They are not counted in
  // `slots`.
  int set_aside = 0;
  enum class Standing : uint8_t { kOpen, kSilent, kDrained, kLost };
  // A silent node has missed heartbeats but is expected back, so its slots count as free later. A
  // drained or lost node counts as having no slots.
  Standing standing = Standing::kOpen;
};

struct GangDemand {
  int size = 0;
  // The ranks are placed in groups of `together` consecutive ranks, and each group must be on one
  // node. It must divide `size`.
  int together = 1;
};

struct Demand {
  int64_t slots() const;

  // The device is "cpu", "cuda" or empty. If it is empty, the job uses GPUs if any node with its
  // labels has them. A CPU job takes a GPU node's slots only if the other nodes have no room.
  std::string device;
  std::vector<GangDemand> gangs;
  // The labels that a node must all have to run the job.
  Labels labels = {};
};

// A Seat is the node and the slot at which one process runs.
struct Seat {
  std::string node;
  // The slot's index on the node, or -1 for a process that takes no slot.
  int slot = -1;

  auto operator<=>(const Seat&) const = default;
};

struct Placement {
  bool on_gpus = false;
  // The node that runs the driver, and any workers that take no slot.
  std::string home_node;
  // The seats, indexed by gang and then by rank. The ranks of a gang on one node are consecutive.
  std::vector<std::vector<Seat>> gangs;
};

// Returns the names of all nodes that the placement uses, including its home node.
std::set<std::string> NodesOf(const Placement& placement);

struct NoPlacement {
  // If this is true, the job will fit once other jobs end. Otherwise it needs more or other nodes.
  bool fits_later = false;
  // The text that completes the sentence "the job waits for ...".
  std::string reason;
  // If the job needs more or other nodes, this says what each known node lacks.
  std::vector<std::string> shortfalls = {};
};

// Places every gang of `demand` on free slots, each on as few nodes as possible. If any gang does
// not fit, returns the reason instead.
std::variant<Placement, NoPlacement> Place(const Demand& demand,
                                           const std::vector<NodeCapacity>& nodes);

// Returns, for each node, the number of slots that the job could use if no other job were running.
std::vector<int> UsableSlots(const Demand& demand, const std::vector<NodeCapacity>& nodes);

// Returns whether all gangs of `demand` fit if node i has room[i] free slots.
bool Fits(const Demand& demand, std::vector<int> room);

}  // namespace rankherd
