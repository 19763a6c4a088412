#include "worker/parallel/weight_sync.h"

#include "common/status.h"
#include "worker/parallel/digest.h"

namespace rankherd {
namespace {

Route RouteOfSync(const wire::WeightSync& description, const ModelConfig& config,
                  const ProcessGroup& group) {
  const ShardMap policy(config, Partition::OfWeights(Mesh::Of(description.from())));
  const ShardMap rollout(config, Partition::OfWeights(Mesh::Of(description.to())));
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
  if (to == nullptr ||
      DigestOf(to->blocks, to->layout->HeldSlices(), to->options().device()).item<int64_t>() ==
          expected)
    return absl::OkStatus();
  return DamagedInTransit();
}

}  // namespace rankherd
