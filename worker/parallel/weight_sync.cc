#include "worker/parallel/weight_sync.h"

#include "common/status.h"
#include "worker/parallel/digest.h"

namespace rankherd {
namespace {

Route RouteOfSync(const wire::WeightSync& description, const ModelConfig& config,
                  const ProcessGroup& group) {
  const ShardMap policy(config, Partition::OfWeights(Mesh::Of(description.from())).Trained());
  const ShardMap rollout(config, Partition::OfWeights(Mesh::Of(description.to())).Trained());
  const int first_receiver = group.size() - rollout.ranks();
  const auto wanted = [&](int member) {
    return member < first_receiver ? std::vector<Slice>() : rollout.Of(member - first_receiver);
  };
  return PlanRoute(policy, wanted, group.rank(), group.size());
}

}  // namespace

WeightSync::WeightSync(ActorContext& context, const wire::WeightSync& description,
                       const ModelConfig& config, at::TensorOptions options)
    : group_(ProcessGroup::Join(context, description.group(), options.device())),
      resharder_(group_, RouteOfSync(description, config, group_), options,
                 description.bucket_bytes()) {}

absl::Status WeightSync::Run(const Weights* from, Weights* to) const {
  const auto buffers = [](const Weights* weights) {
    return weights != nullptr ? Resharder::Buffers(weights->blocks) : Resharder::Buffers();
  };
  const int64_t expected = resharder_.ExpectedDigest(buffers(from));
  resharder_.Move(buffers(from), buffers(to), "bucket");
  if (to == nullptr) return absl::OkStatus();
  std::vector<Slice> received = to->layout->HeldSlices();
  std::erase_if(received, [&](const Slice& slice) { return to->layout->IsFrozen(slice.tensor); });
  const auto found = DigestOf(to->blocks, received, to->options().device()).item<int64_t>();
  return found == expected ? absl::OkStatus() : DamagedInTransit();
}

}  // namespace rankherd
