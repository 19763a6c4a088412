#include "training/survivors.h"

#include <algorithm>
#include <vector>

namespace rankherd {
namespace {

// For state that `ways` consecutive ranks of a stage divide. False if some part has no replica
// left.
bool ChooseSources(const std::vector<bool>& whole, const Mesh& mesh, int ways,
                   google::protobuf::RepeatedField<int32_t>& by_rank) {
  by_rank.Resize(mesh.ranks(), -1);
  const int replicas = mesh.stage_ranks() / ways;
  for (int part = 0; part < mesh.pp * ways; ++part) {
    const int first = part / ways * mesh.stage_ranks() + part % ways;
    int source = -1;
    bool lost = false;
    for (int replica = 0; replica < replicas; ++replica) {
      if (whole[first + replica * ways]) {
        source = replica;
      } else {
        lost = true;
      }
    }
    if (source < 0) return false;
    for (int replica = 0; lost && replica < replicas; ++replica)
      by_rank[first + replica * ways] = source;
  }
  return true;
}

}  // namespace

std::optional<Salvage> SalvageFrom(std::span<const wire::HeldState> held, const Mesh& mesh) {
  const wire::HeldState& newest = *std::ranges::max_element(
      held, {}, [](const wire::HeldState& rank) { return rank.committed().step(); });
  if (!newest.has_committed()) return std::nullopt;
  Salvage salvage = {.state = newest.committed(), .refill = {}};
  salvage.refill.set_weight_version(salvage.state.weight_version());
  std::vector<bool> whole(held.size());
  for (size_t rank = 0; rank < held.size(); ++rank)
    whole[rank] = held[rank].weight_version() == salvage.state.weight_version();
  salvage.lost_ranks = static_cast<int>(std::ranges::count(whole, false));
  if (salvage.lost_ranks > 0 && Partition::OfOptimizer(mesh).divided) return std::nullopt;
  if (!ChooseSources(whole, mesh, mesh.tp, *salvage.refill.mutable_sources()) ||
      !ChooseSources(whole, mesh, mesh.expert_ways(), *salvage.refill.mutable_expert_sources()))
    return std::nullopt;
  return salvage;
}

}  // namespace rankherd
