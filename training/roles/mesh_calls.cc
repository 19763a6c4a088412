#include "training/roles/mesh_calls.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "common/math.h"
#include "common/status.h"
#include "sharding/pipeline.h"
#include "sharding/slice.h"

namespace rankherd {

absl::StatusOr<wire::Mesh> CreateMesh(Job& job, const Gang& gang, std::string_view role,
                                      const Mesh& mesh, Use use) {
  for (const auto& [name, ranks] : GroupsOf(mesh, use, role)) {
    std::vector<GroupMember> members;
    members.reserve(ranks.size());
    for (const int rank : ranks) members.push_back({gang.name(), rank});
    RH_TRY(job.CreateGroup(name, members));
  }
  wire::Mesh description;
  description.set_role(role);
  *description.mutable_parallel() = mesh.ToMessage();
  return description;
}

PlannedBatch::PlannedBatch(std::vector<SampleView> samples, const Mesh& mesh, int64_t token_budget)
    : mesh_(mesh),
      samples_(std::move(samples)),
      plans_(PlanBatches(samples_, mesh.dp, token_budget, MicroBatchesToFill(mesh.pp))) {}

Pixels PlannedBatch::PixelsFor(int rank) const {
  const RankPlan& plan = plans_[mesh_.dp_index(rank)];
  Pixels pixels;
  for (const wire::MicroBatch& batch : plan.micro_batches) {
    for (const int index : ImagesOfRank(batch.images(), mesh_, rank)) {
      const int number = batch.images(index).number();
      pixels.try_emplace(number, plan.pixels.at(number));
      ReportProgress();
    }
  }
  return pixels;
}

absl::StatusOr<std::vector<std::vector<float>>> PlannedBatch::BySample(
    std::span<const wire::LogProbs> by_rank) const {
  std::vector<std::vector<float>> sums(mesh_.dp);
  for (int rank = 0; rank < mesh_.ranks(); ++rank) {
    const auto& values = by_rank[rank].values();
    std::vector<float>& sum = sums[mesh_.dp_index(rank)];
    sum.resize(std::max<size_t>(sum.size(), values.size()));
    std::transform(values.begin(), values.end(), sum.begin(), sum.begin(), std::plus());
  }
  std::vector<std::vector<float>> by_sample(samples_.size());
  for (int index = 0; index < mesh_.dp; ++index)
    RH_TRY(UnpackTargets(plans_[index], sums[index], samples_, by_sample));
  return by_sample;
}

int FirstSequenceOf(int dp_index, int sequences, const Mesh& mesh) {
  return static_cast<int>(DivideUp(int64_t{dp_index} * sequences, mesh.dp));
}

SharedRequests<wire::GenerateRequest> SplitSequences(wire::GenerateRequest request,
                                                     const Mesh& mesh) {
  google::protobuf::RepeatedPtrField<wire::GenerateRequest::Sequence> all;
  all.Swap(request.mutable_sequences());
  Pixels pixels;
  pixels.swap(*request.mutable_pixels());
  const auto start_of = [&](int index) {
    return all.begin() + FirstSequenceOf(index, all.size(), mesh);
  };
  SharedRequests<wire::GenerateRequest> by_index;
  for (int index = 0; index < mesh.dp; ++index) {
    const auto own = std::make_shared<wire::GenerateRequest>(request);
    own->mutable_sequences()->Add(start_of(index), start_of(index + 1));
    for (const wire::GenerateRequest::Sequence& sequence : own->sequences()) {
      for (const wire::Image& image : request.prompts(sequence.prompt()).images()) {
        own->mutable_pixels()->try_emplace(image.number(), pixels.at(image.number()));
        ReportProgress();
      }
    }
    by_index.push_back(own);
  }
  SharedRequests<wire::GenerateRequest> requests(mesh.ranks());
  for (int rank = 0; rank < mesh.ranks(); ++rank) requests[rank] = by_index[mesh.dp_index(rank)];
  return requests;
}

}  // namespace rankherd
