// Decides where all of a job's gangs go, or that none of them can.
#pragma once

#include <string>
#include <variant>
#include <vector>

namespace rankherd {

struct NodeCapacity {
  std::string name;
  bool has_gpus = false;
  int slots = 0;
  // Ascending.
  std::vector<int> free_slots;
};

struct Demand {
  // "cpu", "cuda", or empty: GPUs if any node has them. CPU work may take a GPU node's slots.
  std::string device;
  std::vector<int> gang_sizes;
};

struct Seat {
  std::string node;
  // -1 for a process that takes none.
  int slot = -1;

  bool operator==(const Seat&) const = default;
};

struct Placement {
  bool on_gpus = false;
  // For the driver and for workers that take no slot.
  std::string home_node;
  // By gang, then by rank. Neighbouring ranks share a node.
  std::vector<std::vector<Seat>> gangs;
};

struct NoPlacement {
  // If true, the job fits once others end. If false, it needs more nodes.
  bool fits_later = false;
  std::string reason;
};

// Spreads each gang over as few nodes as it can.
std::variant<Placement, NoPlacement> Place(const Demand& demand, std::vector<NodeCapacity> nodes);

}  // namespace rankherd
