#include "scheduler/placement.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/text.h"

namespace rankherd {
namespace {

using Standing = NodeCapacity::Standing;

struct NodeShare {
  size_t node = 0;
  int slots = 0;
};
// A Division lists, for each gang, how many slots it takes on which nodes.
using Division = std::vector<std::vector<NodeShare>>;

// Chooses the nodes for one gang, and subtracts its slots from `room`. It takes the nodes with the
// most free slots until one node can hold the remainder. The remainder goes to the fullest such
// node (best fit), which keeps large holes for large gangs. Returns nothing if the gang does not
// fit.
std::vector<NodeShare> DivideGang(const GangDemand& gang, std::vector<int>& room) {
  std::vector<NodeShare> offers;
  for (size_t node = 0; node < room.size(); ++node) {
    if (room[node] >= gang.together)
      offers.push_back({node, room[node] - room[node] % gang.together});
  }
  std::ranges::stable_sort(offers, std::greater(), &NodeShare::slots);
  std::vector<NodeShare> shares;
  int wanted = gang.size;
  auto next = offers.begin();
  for (; next != offers.end() && next->slots < wanted; ++next) {
    shares.push_back(*next);
    wanted -= next->slots;
  }
  if (next == offers.end()) return {};
  const auto last = std::ranges::min_element(next, offers.end(), {}, [&](const NodeShare& offer) {
    return std::pair(offer.slots < wanted, room[offer.node]);
  });
  shares.push_back({last->node, wanted});
  for (const NodeShare& share : shares) room[share.node] -= share.slots;
  return shares;
}

// Returns the order in which gangs are placed. Gangs that need the most ranks on one node go first,
// and then larger gangs.
std::vector<size_t> PlacementOrder(const Demand& demand) {
  std::vector<size_t> order(demand.gangs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t gang) {
    return std::pair(demand.gangs[gang].together, demand.gangs[gang].size);
  });
  return order;
}

int64_t Total(const std::vector<int>& room) {
  return std::reduce(room.begin(), room.end(), int64_t{0});
}

std::optional<Division> Divide(const Demand& demand, std::vector<int> room) {
  if (Total(room) < demand.slots()) return std::nullopt;
  Division division(demand.gangs.size());
  for (const size_t gang : PlacementOrder(demand)) {
    division[gang] = DivideGang(demand.gangs[gang], room);
    if (division[gang].empty()) return std::nullopt;
  }
  return division;
}

// Returns a label that the job requires and the node lacks, or null if the node has all of them.
const Labels::value_type* MissingLabel(const Demand& demand, const NodeCapacity& node) {
  for (const Labels::value_type& label : demand.labels) {
    const auto found = node.labels.find(label.first);
    if (found == node.labels.end() || found->second != label.second) return &label;
  }
  return nullptr;
}

bool WantsGpus(const Demand& demand, const std::vector<NodeCapacity>& nodes) {
  return demand.device == "cuda" ||
         (demand.device.empty() && std::ranges::any_of(nodes, [&](const NodeCapacity& node) {
            return node.has_gpus && node.standing != Standing::kLost &&
                   MissingLabel(demand, node) == nullptr;
          }));
}

bool IsEligible(const Demand& demand, bool on_gpus, const NodeCapacity& node) {
  return node.standing <= Standing::kSilent && (node.has_gpus || !on_gpus) &&
         MissingLabel(demand, node) == nullptr;
}

int MostTogether(const Demand& demand) {
  return demand.gangs.empty() ? 1 : demand.gangs[PlacementOrder(demand).front()].together;
}

// Describes what the job needs, such as "8 GPU slots, in groups of 4 on one node, with rack=a". A
// job that has only a driver needs "a node".
std::string Wanted(const Demand& demand, bool on_gpus) {
  const int together = MostTogether(demand);
  const std::string gpu = on_gpus ? "GPU " : "";
  return absl::StrCat(
      demand.gangs.empty() ? "a " + gpu + "node" : Count(demand.slots(), gpu + "slot"),
      together > 1 ? absl::StrCat(", in groups of ", together, " on one node") : "",
      demand.labels.empty()
          ? ""
          : ", with " + absl::StrJoin(demand.labels, " and ", absl::PairFormatter("=")));
}

std::string ShortfallOf(const Demand& demand, bool on_gpus, const NodeCapacity& node) {
  if (node.standing == Standing::kLost) return "is lost";
  if (node.standing == Standing::kDrained) return "is drained";
  if (on_gpus && !node.has_gpus) return "has no GPU";
  if (const Labels::value_type* label = MissingLabel(demand, node))
    return absl::StrCat("lacks the label ", label->first, "=", label->second);
  // For a job that needs no slot, missed heartbeats are the only remaining reason to skip a node.
  if (demand.gangs.empty()) return "is silent";
  std::string text = "has " + Count(node.slots, "slot");
  if (node.set_aside > 0) absl::StrAppend(&text, " and ", node.set_aside, " set aside");
  const int together = MostTogether(demand);
  if (const int odd = node.slots % together; odd > 0) {
    absl::StrAppend(&text, ", ", together - odd, " short of ",
                    node.slots < together ? "a" : "another", " group");
  }
  return text;
}

// Explains why the job cannot run on the known nodes. Nodes that lack the same thing share a line.
NoPlacement NeedsOtherNodes(const Demand& demand, bool on_gpus,
                            const std::vector<NodeCapacity>& nodes, int64_t usable) {
  constexpr size_t kMaxInReason = 8;
  std::map<std::string, std::vector<std::string>> alike;
  for (const NodeCapacity& node : nodes)
    alike[ShortfallOf(demand, on_gpus, node)].push_back(node.name);
  std::vector<std::string> brief;
  NoPlacement refusal;
  for (const auto& [shortfall, names] : alike) {
    const std::string predicate = absl::StrCat(names.size() > 1 ? ": each " : " ", shortfall);
    refusal.shortfalls.push_back(absl::StrJoin(names, ", ") + predicate);
    if (brief.size() < kMaxInReason) brief.push_back(ListSome(names) + predicate);
  }
  std::ranges::sort(brief);
  std::ranges::sort(refusal.shortfalls);
  if (alike.size() > kMaxInReason) brief.emplace_back("and so on");
  refusal.reason = Wanted(demand, on_gpus);
  if (!demand.gangs.empty())
    absl::StrAppend(&refusal.reason, "; the connected nodes have ", usable, " in all");
  if (usable < demand.slots())
    absl::StrAppend(&refusal.reason, ", ", demand.slots() - usable, " too few");
  absl::StrAppend(&refusal.reason, " (", absl::StrJoin(brief, "; "), ")");
  return refusal;
}

Placement AssignSeats(const Demand& demand, const Division& division,
                      const std::vector<NodeCapacity>& nodes) {
  Placement placement;
  std::vector<size_t> taken(nodes.size());
  for (const std::vector<NodeShare>& shares : division) {
    std::vector<Seat>& seats = placement.gangs.emplace_back();
    for (const auto& [node, slots] : shares) {
      for (int i = 0; i < slots; ++i)
        seats.push_back({nodes[node].name, nodes[node].free_slots[taken[node]++]});
    }
  }
  if (!division.empty())
    placement.home_node = placement.gangs[PlacementOrder(demand).front()].front().node;
  return placement;
}

}  // namespace

int64_t Demand::slots() const {
  int64_t total = 0;
  for (const GangDemand& gang : gangs) total += gang.size;
  return total;
}

std::set<std::string> NodesOf(const Placement& placement) {
  std::set<std::string> nodes = {placement.home_node};
  for (const std::vector<Seat>& gang : placement.gangs) {
    for (const Seat& seat : gang) nodes.insert(seat.node);
  }
  return nodes;
}

std::vector<int> UsableSlots(const Demand& demand, const std::vector<NodeCapacity>& nodes) {
  const bool on_gpus = WantsGpus(demand, nodes);
  std::vector<int> usable(nodes.size());
  for (size_t i = 0; i < nodes.size(); ++i)
    usable[i] = IsEligible(demand, on_gpus, nodes[i]) ? nodes[i].slots : 0;
  return usable;
}

bool Fits(const Demand& demand, std::vector<int> room) {
  return Divide(demand, std::move(room)).has_value();
}

std::variant<Placement, NoPlacement> Place(const Demand& demand,
                                           const std::vector<NodeCapacity>& nodes) {
  if (nodes.empty()) return NoPlacement{false, "an agent to join; none is connected"};
  const bool on_gpus = WantsGpus(demand, nodes);
  const NodeCapacity* home = nullptr;
  std::vector<int> free(nodes.size());
  std::vector<int> free_without_gpus(nodes.size());
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (nodes[i].standing != Standing::kOpen || !IsEligible(demand, on_gpus, nodes[i])) continue;
    if (home == nullptr) home = &nodes[i];
    free[i] = static_cast<int>(nodes[i].free_slots.size());
    if (!nodes[i].has_gpus) free_without_gpus[i] = free[i];
  }

  std::optional<Division> division = Divide(demand, free_without_gpus);
  if (!division) division = Divide(demand, free);
  if (division && home != nullptr) {
    Placement placement = AssignSeats(demand, *division, nodes);
    placement.on_gpus = on_gpus;
    if (placement.home_node.empty()) placement.home_node = home->name;
    return placement;
  }
  const std::vector<int> usable = UsableSlots(demand, nodes);
  if (demand.gangs.empty() || !Fits(demand, usable))
    return NeedsOtherNodes(demand, on_gpus, nodes, Total(usable));
  return NoPlacement{true, absl::StrCat(Wanted(demand, on_gpus), "; ", Total(free), " of ",
                                        Total(usable), " are free")};
}

}  // namespace rankherd
