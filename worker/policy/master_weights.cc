#include "worker/policy/master_weights.h"

#include "common/status.h"
#include "worker/checkpoint/load.h"
#include "worker/model/device.h"

namespace rankherd {

absl::StatusOr<MasterWeights> MasterWeights::Load(const std::filesystem::path& folder,
                                                  const DeviceMesh& mesh,
                                                  at::ScalarType compute_type) {
  RH_ASSIGN(const ModelConfig config, ReadModelConfig(folder));
  const at::TensorOptions on_device(mesh.device);
  const Partition updated = Partition::OfOptimizer(mesh.shape);
  MasterWeights weights;
  weights.replicas_ = mesh.replicas;
  weights.compute_ = std::make_shared<Weights>(
      Weights::Zeros(WeightLayout(config, Partition::OfWeights(mesh.shape), mesh.rank),
                     on_device.dtype(compute_type)));
  weights.master_ =
      compute_type == at::kFloat
          ? weights.compute_->ViewAs(updated)
          : Weights::Zeros(WeightLayout(config, updated, mesh.rank), on_device.dtype(at::kFloat));
  RH_TRY(LoadInto(weights.master_, folder));
  weights.Publish(0);
  return weights;
}

void MasterWeights::Publish(int64_t version) {
  const bool same_parts = compute_->layout->partition == master_.layout->partition;
  for (size_t block = 0; block < master_.blocks.size(); ++block) {
    const at::Tensor& from = master_.blocks[block];
    const at::Tensor& to = compute_->blocks[block];
    if (to.is_same(from)) continue;
    ReportProgressOn(to.device());
    if (same_parts) {
      to.copy_(from);
    } else {
      const at::Tensor shard = from.to(to.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
      replicas_.StartAllGather(to, shard, master_.layout->blocks[block].name + ".update").Wait();
    }
  }
  replicas_.Settle();
  master_.version = compute_->version = version;
}

}  // namespace rankherd
