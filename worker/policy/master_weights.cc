#include "worker/policy/master_weights.h"

#include "common/status.h"
#include "worker/checkpoint/load.h"
#include "worker/model/device.h"

namespace rankherd {

absl::StatusOr<MasterWeights> MasterWeights::Load(const std::filesystem::path& folder,
                                                  const DeviceMesh& mesh,
                                                  at::ScalarType compute_type, HostMemory* host) {
  RH_ASSIGN(const ModelConfig config, ReadModelConfig(folder));
  const at::TensorOptions on_device(mesh.device);
  const Partition updated = Partition::OfOptimizer(mesh.shape);
  MasterWeights weights;
  weights.replicas_ = mesh.replicas;
  Weights compute =
      Weights::Zeros(WeightLayout(config, Partition::OfWeights(mesh.shape), mesh.rank),
                     on_device.dtype(compute_type));
  const WeightLayout layout(config, updated, mesh.rank);
  weights.master_ = host != nullptr ? host->Zeros(layout, at::kFloat)
                    : compute_type == at::kFloat
                        ? compute.ViewAs(updated)
                        : Weights::Zeros(layout, on_device.dtype(at::kFloat));
  weights.compute_ = std::make_shared<ParkedWeights>(std::move(compute), host);
  RH_TRY(LoadInto(weights.master_, folder));
  weights.Publish(0);
  return weights;
}

void MasterWeights::Publish(int64_t version) {
  const ParkedWeights::Visit compute = compute_->Fetch();
  const bool same_parts = compute->layout->partition == master_.layout->partition;
  for (size_t block = 0; block < master_.blocks.size(); ++block) {
    const at::Tensor& from = master_.blocks[block];
    const at::Tensor& to = compute->blocks[block];
    if (to.is_same(from)) continue;
    ReportProgressOn(to.device());
    if (same_parts) {
      to.copy_(from);
    } else {
      const at::Tensor shard = at::empty(from.sizes(), to.options()).copy_(from);
      replicas_.StartAllGather(to, shard, master_.layout->blocks[block].name + ".update").Wait();
    }
  }
  replicas_.Settle();
  compute_->Keep();
  master_.version = compute->version = version;
}

}  // namespace rankherd
