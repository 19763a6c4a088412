// This file splits the work of a call among the ranks of a role's device mesh, and merges the
// ranks' replies.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "batch/batch_images.h"
#include "batch/batch_plan.h"
#include "rankherd/driver.h"
#include "rankherd/progress.h"
#include "rankherd/wire/model.pb.h"
#include "sharding/mesh.h"

namespace rankherd {

// Asks the controller to create the process groups that `mesh` needs, and returns the mesh as a
// message for the workers. The role's ranks are the first ranks of `gang`.
absl::StatusOr<wire::Mesh> CreateMesh(Job& job, const Gang& gang, std::string_view role,
                                      const Mesh& mesh, Use use);

// One request for each rank. Ranks that get the same work point to the same request.
template <class Request>
using SharedRequests = std::vector<std::shared_ptr<const Request>>;

// A PlannedBatch is a batch of sequences, divided among a role's data-parallel replicas and packed
// into micro-batches.
class PlannedBatch {
 public:
  PlannedBatch(std::span<const Sequence> sequences, const Mesh& mesh, int64_t token_budget,
               const Replay& replay = {});

  // Returns one request for each rank: a copy of `common` with that rank's micro-batches and
  // pixels.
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

  // Regroups the log-probs that the ranks returned into one vector for each sequence.
  absl::StatusOr<std::vector<std::vector<float>>> BySequence(
      std::span<const wire::LogProbs> by_rank) const;
  // Returns the data-parallel index of the replica that computes each sequence.
  std::vector<int> Replicas() const;

 private:
  Pixels PixelsFor(int rank) const;

  const Mesh mesh_;
  const std::vector<RankPlan> plans_;
  // The number of tokens after each sequence's prefix.
  std::vector<size_t> lengths_;
};

}  // namespace rankherd
