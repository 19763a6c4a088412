#include "worker/parallel/replica_check.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace rankherd {
namespace {

// Returns a matrix on the host whose rows are the ranks' `values`.
at::Tensor GatherRows(const ProcessGroup& group, at::Device device, std::vector<uint64_t> values) {
  const at::Tensor row = at::from_blob(values.data(), {1, std::ssize(values)}, at::kLong);
  const at::Tensor rows =
      group.AllGather(row.to(device, at::kLong, false, /*copy=*/true), "checksums");
  group.Settle();
  return rows.cpu();
}

}  // namespace

std::optional<wire::UpdateReply::Disagreement> CompareReplicas(
    const DeviceMesh& mesh, const ProcessGroup& replicas, const WeightLayout& layout,
    const std::vector<uint64_t>& by_tensor) {
  if (replicas.size() == 1 || by_tensor.empty()) return std::nullopt;
  const at::Tensor totals = GatherRows(
      replicas, mesh.device,
      {std::reduce(by_tensor.begin(), by_tensor.end()), static_cast<uint64_t>(mesh.rank)});
  const auto total_and_rank = totals.accessor<int64_t, 2>();
  std::map<int64_t, int> votes;
  for (int member = 0; member < replicas.size(); ++member) ++votes[total_and_rank[member][0]];
  if (votes.size() == 1) return std::nullopt;

  const auto [usual, count] =
      *std::ranges::max_element(votes, {}, [](const auto& vote) { return vote.second; });
  const bool has_majority = 2 * count > replicas.size();
  wire::UpdateReply::Disagreement disagreement;
  disagreement.set_replicas(replicas.size());
  for (int member = 0; member < replicas.size(); ++member) {
    if (!has_majority || total_and_rank[member][0] != usual)
      disagreement.add_ranks(static_cast<int>(total_and_rank[member][1]));
  }
  const at::Tensor sums = GatherRows(replicas, mesh.device, by_tensor);
  const auto first = sums.ne(sums[0]).any(0).nonzero()[0].item<int64_t>();
  disagreement.set_tensor(layout.tensors[first].name);
  return disagreement;
}

}  // namespace rankherd
