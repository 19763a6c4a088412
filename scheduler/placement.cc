#include "scheduler/placement.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "common/text.h"

namespace rankherd {
namespace {

// The fullest node that holds all `wanted` slots, which keeps large holes for large gangs.
// Failing that, the emptiest.
NodeCapacity& NextNode(std::vector<NodeCapacity>& nodes, int wanted) {
  return *std::ranges::min_element(nodes, {}, [&](const NodeCapacity& node) {
    const int64_t spare = std::ssize(node.free_slots) - wanted;
    return std::pair(spare < 0, std::abs(spare));
  });
}

std::vector<Seat> SeatGang(std::vector<NodeCapacity>& nodes, int size) {
  std::vector<Seat> seats;
  for (int wanted = size; wanted > 0; wanted = size - static_cast<int>(seats.size())) {
    NodeCapacity& node = NextNode(nodes, wanted);
    const auto end =
        node.free_slots.begin() + std::min<int64_t>(wanted, std::ssize(node.free_slots));
    for (auto slot = node.free_slots.begin(); slot != end; ++slot) {
      seats.push_back({node.name, *slot});
    }
    node.free_slots.erase(node.free_slots.begin(), end);
  }
  return seats;
}

}  // namespace

std::variant<Placement, NoPlacement> Place(const Demand& demand, std::vector<NodeCapacity> nodes) {
  if (nodes.empty()) return NoPlacement{false, "an agent to join; none is connected"};
  Placement placement;
  placement.on_gpus =
      demand.device == "cuda" ||
      (demand.device.empty() && std::ranges::any_of(nodes, &NodeCapacity::has_gpus));
  if (placement.on_gpus) std::erase_if(nodes, [](const auto& node) { return !node.has_gpus; });

  const int64_t needed =
      std::reduce(demand.gang_sizes.begin(), demand.gang_sizes.end(), int64_t{0});
  int64_t total = 0;
  int64_t free = 0;
  for (const NodeCapacity& node : nodes) {
    total += node.slots;
    free += std::ssize(node.free_slots);
  }
  const std::string wanted = Count(needed, placement.on_gpus ? "GPU slot" : "slot");
  if (total < needed || nodes.empty()) {
    return NoPlacement{false,
                       absl::StrCat(wanted, "; the connected nodes have ", total, " in all")};
  }
  if (free < needed)
    return NoPlacement{true, absl::StrCat(wanted, "; ", free, " of ", total, " are free")};

  // Large gangs choose first, as they are the harder to keep together.
  std::vector<size_t> order(demand.gang_sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t gang) { return demand.gang_sizes[gang]; });
  placement.gangs.resize(order.size());
  for (const size_t gang : order) placement.gangs[gang] = SeatGang(nodes, demand.gang_sizes[gang]);
  placement.home_node =
      needed > 0 ? placement.gangs[order.front()].front().node : nodes.front().name;
  return placement;
}

}  // namespace rankherd
