// Calls to a role whose ranks form a mesh: who gets which part of the work, and how replies add up.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "batch/batch_images.h"
#include "batch/batch_plan.h"
#include "rankherd/driver.h"
#include "rankherd/progress.h"
#include "rankherd/wire/rollout.pb.h"
#include "sharding/mesh.h"

namespace rankherd {

// Has the controller build the groups of a role whose ranks are the first of `gang`.
absl::StatusOr<wire::Mesh> CreateMesh(Job& job, const Gang& gang, std::string_view role,
                                      const Mesh& mesh, Use use);

// By rank. Those with the same work have the same one.
template <class Request>
using SharedRequests = std::vector<std::shared_ptr<const Request>>;

// Samples as the ranks of one role will see them.
class PlannedBatch {
 public:
  PlannedBatch(std::vector<SampleView> samples, const Mesh& mesh, int64_t token_budget);

  // `common` with each rank's micro-batches.
  template <class Request>
  SharedRequests<Request> Requests(const Request& common) const {
    SharedRequests<Request> without_pixels;
    for (const RankPlan& plan : plans_) {
      const auto request = std::make_shared<Request>(common);
      request->mutable_micro_batches()->Add(plan.micro_batches.begin(), plan.micro_batches.end());
      without_pixels.push_back(request);
      ReportProgress();
    }
    SharedRequests<Request> requests(mesh_.ranks());
    for (int rank = 0; rank < mesh_.ranks(); ++rank) {
      requests[rank] = without_pixels[mesh_.dp_index(rank)];
      if (Pixels pixels = PixelsFor(rank); !pixels.empty()) {
        const auto request = std::make_shared<Request>(*requests[rank]);
        request->mutable_pixels()->swap(pixels);
        requests[rank] = request;
      }
    }
    return requests;
  }

  // From each rank's log-probs to each sample's.
  absl::StatusOr<std::vector<std::vector<float>>> BySample(
      std::span<const wire::LogProbs> by_rank) const;

 private:
  Pixels PixelsFor(int rank) const;

  const Mesh mesh_;
  const std::vector<SampleView> samples_;
  const std::vector<RankPlan> plans_;
};

// Where the run of a data-parallel index begins, of so many sequences in all.
int FirstSequenceOf(int dp_index, int sequences, const Mesh& mesh);

// With even, consecutive runs of the sequences. A rank gets only those prompts' pixels.
SharedRequests<wire::GenerateRequest> SplitSequences(wire::GenerateRequest request,
                                                     const Mesh& mesh);

}  // namespace rankherd
