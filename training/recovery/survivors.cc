#include "training/recovery/survivors.h"

#include <algorithm>
#include <map>
#include <vector>

#include "storage/checkpoint.h"

namespace rankherd {
namespace {

// Chooses the data-parallel replica from which each lost shard is copied. `ways` is the TP or EP
// degree: the number of consecutive ranks of a pipeline stage that together hold one copy of the
// state. Sets `by_rank` to the source replica's index for every rank of a shard that needs copying,
// and to -1 for other ranks. Returns false if some shard has no intact replica.
bool ChooseSources(const std::vector<bool>& whole, const Mesh& mesh, int ways,
                   google::protobuf::RepeatedField<int32_t>& by_rank) {
  const std::vector<int32_t> none(mesh.ranks(), -1);
  by_rank.Assign(none.begin(), none.end());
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

std::optional<PeerRecovery> PlanPeerRecovery(std::span<const wire::HeldState> held,
                                             const Mesh& mesh, int64_t version) {
  PeerRecovery peer_recovery;
  peer_recovery.refill.set_weight_version(version);
  std::vector<bool> whole(held.size());
  for (size_t rank = 0; rank < held.size(); ++rank)
    whole[rank] = held[rank].weight_version() == version;
  peer_recovery.lost_ranks = static_cast<int>(std::ranges::count(whole, false));
  if (peer_recovery.lost_ranks > 0 && Partition::OfOptimizer(mesh).divided) return std::nullopt;
  if (!ChooseSources(whole, mesh, mesh.tp, *peer_recovery.refill.mutable_sources()) ||
      !ChooseSources(whole, mesh, mesh.expert_ways(),
                     *peer_recovery.refill.mutable_expert_sources()))
    return std::nullopt;
  return peer_recovery;
}

stored::Checkpoint NewestCommitted(std::span<const wire::SurvivorState> survivors) {
  const auto step_of = [](const wire::SurvivorState& survivor) {
    return survivor.held().committed().step();
  };
  return std::ranges::max_element(survivors, {}, step_of)->held().committed();
}

std::optional<std::vector<std::vector<int>>> AssignShardsToSurvivors(
    std::span<const wire::SurvivorState> survivors, const stored::Checkpoint& step,
    const std::string& role) {
  const int64_t version = StateOfRole(step, role).weight_version();
  const wire::SurvivorState& mesh =
      *std::ranges::max_element(survivors, {}, &wire::SurvivorState::ranks);
  if (step.step() == 0 || mesh.ranks() == 0) return std::nullopt;
  const auto part_of = [&](int rank) {
    return std::pair(rank / mesh.stage_ranks(), rank % mesh.period());
  };
  std::vector<std::vector<int>> shares(survivors.size());
  std::vector<bool> is_whole(mesh.ranks());
  std::map<std::pair<int, int>, std::vector<size_t>> holders;
  for (size_t i = 0; i < survivors.size(); ++i) {
    const wire::HeldState& held = survivors[i].held();
    const bool only_skipped = survivors[i].unchanged() && held.committed().step() == step.step() &&
                              held.weight_version() >= 0;
    if (!survivors[i].has_held() || (held.weight_version() != version && !only_skipped)) continue;
    shares[i].push_back(survivors[i].rank());
    is_whole[survivors[i].rank()] = true;
    holders[part_of(survivors[i].rank())].push_back(i);
  }
  for (int rank = 0; rank < mesh.ranks(); ++rank) {
    if (is_whole[rank]) continue;
    const std::vector<size_t>& peers = holders[part_of(rank)];
    if (peers.empty()) return std::nullopt;
    shares[*std::ranges::min_element(peers, {}, [&](size_t i) { return shares[i].size(); })]
        .push_back(rank);
  }
  return shares;
}

}  // namespace rankherd
