#include "training/roles/mesh_calls.h"

#include <algorithm>
#include <functional>

#include "common/status.h"
#include "sharding/pipeline.h"

namespace rankherd {

absl::StatusOr<wire::Mesh> CreateMesh(Job& job, const Gang& gang, std::string_view role,
                                      const Mesh& mesh, Use use) {
  std::map<std::string, std::vector<GroupMember>> groups;
  for (const auto& [name, ranks] : GroupsOf(mesh, use, role)) {
    for (const int rank : ranks) groups[name].push_back({gang.name(), rank});
  }
  RH_TRY(job.CreateGroups(groups));
  wire::Mesh description;
  description.set_role(role);
  *description.mutable_parallel() = mesh.ToMessage();
  return description;
}

PlannedBatch::PlannedBatch(std::span<const Sequence> sequences, const Mesh& mesh,
                           int64_t token_budget, const Replay& replay)
    : mesh_(mesh),
      plans_(PlanBatches(sequences, mesh.dp, token_budget, MicroBatchesToFill(mesh.pp), replay)) {
  for (const Sequence& sequence : sequences) lengths_.push_back(sequence.tokens.size());
}

std::vector<int> PlannedBatch::Replicas() const {
  std::vector<int> replicas(lengths_.size());
  for (int index = 0; index < mesh_.dp; ++index) {
    for (const RankPlan::Place& target : plans_[index].targets) replicas[target.sequence] = index;
  }
  return replicas;
}

Pixels PlannedBatch::PixelsFor(int rank) const {
  const RankPlan& plan = plans_[mesh_.dp_index(rank)];
  Pixels pixels;
  for (const wire::MicroBatch& batch : plan.micro_batches) {
    for (const int index : ImagesOfRank(batch.images(), mesh_, rank)) {
      const int number = batch.images(index).number();
      pixels.try_emplace(number, *plan.pixels.at(number));
      ReportProgress();
    }
  }
  return pixels;
}

absl::StatusOr<std::vector<std::vector<float>>> PlannedBatch::BySequence(
    std::span<const wire::LogProbs> by_rank) const {
  std::vector<std::vector<float>> sums(mesh_.dp);
  for (int rank = 0; rank < mesh_.ranks(); ++rank) {
    const auto& values = by_rank[rank].values();
    std::vector<float>& sum = sums[mesh_.dp_index(rank)];
    sum.resize(std::max<size_t>(sum.size(), values.size()));
    std::transform(values.begin(), values.end(), sum.begin(), sum.begin(), std::plus());
  }
  std::vector<std::vector<float>> by_sequence(lengths_.begin(), lengths_.end());
  for (int index = 0; index < mesh_.dp; ++index)
    RH_TRY(UnpackTargets(plans_[index], sums[index], by_sequence));
  return by_sequence;
}

}  // namespace rankherd
