#include "training/survivors.h"

#include <algorithm>

namespace rankherd {

std::optional<Salvage> SalvageFrom(std::span<const wire::HeldState> held, const Mesh& mesh) {
  const wire::HeldState& newest = *std::ranges::max_element(
      held, {}, [](const wire::HeldState& rank) { return rank.committed().step(); });
  if (!newest.has_committed()) return std::nullopt;
  Salvage salvage = {.state = newest.committed(), .refill = {}};
  salvage.refill.set_weight_version(salvage.state.weight_version());
  for (int index = 0; index < mesh.tp; ++index) {
    int source = -1;
    int lost = 0;
    for (int replica = 0; replica < mesh.replicas(); ++replica) {
      if (held[replica * mesh.tp + index].weight_version() == salvage.state.weight_version()) {
        source = replica;
      } else {
        ++lost;
      }
    }
    if (lost > 0 && (source < 0 || Partition::OfOptimizer(mesh).divided)) return std::nullopt;
    salvage.refill.add_sources(lost > 0 ? source : -1);
    salvage.lost_ranks += lost;
  }
  return salvage;
}

}  // namespace rankherd
