#include "training/recovery/survivors.h"

#include <algorithm>
#include <map>
#include <vector>

#include "storage/checkpoint.h"

namespace rankherd {

wire::FinishedStep NewestCommitted(std::span<const wire::HeldState> ranks) {
  const auto newest = std::ranges::max_element(
      ranks, {}, [](const wire::HeldState& rank) { return rank.committed().state().step(); });
  return newest == ranks.end() ? wire::FinishedStep() : newest->committed();
}

std::optional<std::vector<std::vector<int>>> AssignShardsToSurvivors(
    std::span<const wire::SurvivorState> survivors, const stored::Checkpoint& step,
    const std::string& role) {
  if (survivors.empty()) return std::nullopt;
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
    const bool only_skipped = survivors[i].unchanged() &&
                              held.committed().state().step() == step.step() &&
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

std::vector<int> AssignStoredShards(std::span<const wire::SurvivorState> survivors,
                                    std::span<const wire::StoredShard> shards) {
  std::vector<int> all;
  std::map<std::string, std::vector<int>> by_node;
  for (int i = 0; i < std::ssize(survivors); ++i) {
    if (!survivors[i].has_held()) continue;
    all.push_back(i);
    by_node[survivors[i].node()].push_back(i);
  }
  std::vector<int> files(survivors.size());
  std::vector<int> writers(shards.size(), -1);
  for (size_t i = 0; i < shards.size() && !all.empty(); ++i) {
    std::vector<int> near;
    for (const wire::StoredShard::Copy& copy : shards[i].copies())
      std::ranges::copy(by_node[copy.agent().node()], std::back_inserter(near));
    writers[i] =
        std::ranges::min(near.empty() ? all : near, {}, [&](int one) { return files[one]; });
    ++files[writers[i]];
  }
  return writers;
}

}  // namespace rankherd
