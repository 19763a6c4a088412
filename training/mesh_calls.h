// Calls to a role whose ranks form a mesh: who gets which part of the work, and how replies add up.
#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "plan/batch_images.h"
#include "plan/batch_plan.h"
#include "plan/mesh.h"
#include "rankherd/driver.h"
#include "rankherd/wire/actors.pb.h"

namespace rankherd {

// Has the controller build the groups of a role whose ranks are the first of `gang`.
absl::StatusOr<wire::Mesh> CreateMesh(Job& job, const Gang& gang, std::string_view role,
                                      const Mesh& mesh, Use use);

// Samples as the ranks of one role will see them.
class PlannedBatch {
 public:
  PlannedBatch(std::vector<SampleView> samples, const Mesh& mesh, int64_t token_budget);

  // `common` with each rank's micro-batches.
  template <class Request>
  std::vector<Request> Requests(const Request& common) const {
    std::vector<Request> requests(mesh_.ranks(), common);
    for (int rank = 0; rank < mesh_.ranks(); ++rank) {
      const std::vector<wire::MicroBatch>& batches = plans_[mesh_.dp_index(rank)].micro_batches;
      requests[rank].mutable_micro_batches()->Add(batches.begin(), batches.end());
      for (wire::MicroBatch& batch : *requests[rank].mutable_micro_batches())
        DropForeignPixels(*batch.mutable_images(), mesh_, rank);
    }
    return requests;
  }

  // From each rank's log-probs to each sample's.
  absl::StatusOr<std::vector<std::vector<float>>> BySample(
      std::span<const wire::LogProbs> by_rank) const;

 private:
  const Mesh mesh_;
  const std::vector<SampleView> samples_;
  const std::vector<RankPlan> plans_;
};

// Where the run of a data-parallel index begins, of so many sequences in all.
int FirstSequenceOf(int dp_index, int sequences, const Mesh& mesh);

// By rank, with even, consecutive runs of the sequences. A rank gets only those prompts' images.
std::vector<wire::GenerateRequest> SplitSequences(wire::GenerateRequest request, const Mesh& mesh);

}  // namespace rankherd
