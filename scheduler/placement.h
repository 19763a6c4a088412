// Decides where all of a job's gangs go, or that none of them can.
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
  // Those that are free, or will be when their jobs end.
  int slots = 0;
  // Ascending.
  std::vector<int> free_slots;
  Labels labels = {};
  // Slots that are not among `slots`, since something is wrong with them.
  int set_aside = 0;
  enum class Standing : uint8_t { kOpen, kSilent, kDrained, kLost };
  // A silent node is expected back. The other two count as having no slot.
  Standing standing = Standing::kOpen;
};

struct GangDemand {
  int size = 0;
  // Each run of so many ranks must share a node. It divides `size`.
  int together = 1;
};

struct Demand {
  int64_t slots() const;

  // "cpu", "cuda", or empty: GPUs if any node with the labels has them. CPU work takes a GPU node's
  // slots only if the other nodes have no room.
  std::string device;
  std::vector<GangDemand> gangs;
  // A node must have all of these.
  Labels labels = {};
};

struct Seat {
  std::string node;
  // -1 for a process that takes none.
  int slot = -1;

  auto operator<=>(const Seat&) const = default;
};

struct Placement {
  bool on_gpus = false;
  // For the driver and for workers that take no slot.
  std::string home_node;
  // By gang, then by rank. Neighbouring ranks share a node.
  std::vector<std::vector<Seat>> gangs;
};

// With its home node.
std::set<std::string> NodesOf(const Placement& placement);

struct NoPlacement {
  // If true, the job fits once others end. If false, it needs other nodes.
  bool fits_later = false;
  // Completes "the job waits for ...".
  std::string reason;
  // For a job that needs other nodes: what each of the known ones lacks.
  std::vector<std::string> shortfalls = {};
};

// Spreads each gang over as few nodes as it can.
std::variant<Placement, NoPlacement> Place(const Demand& demand,
                                           const std::vector<NodeCapacity>& nodes);

// For each node, how many of its slots the job could ever use.
std::vector<int> UsableSlots(const Demand& demand, const std::vector<NodeCapacity>& nodes);

// Whether the gangs fit if each node has so many slots.
bool Fits(const Demand& demand, std::vector<int> room);

}  // namespace rankherd
