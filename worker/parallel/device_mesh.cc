#include "worker/parallel/device_mesh.h"

#include <algorithm>
#include <map>
#include <string>

#include "collectives/device.h"
#include "worker/ops/dispatch.h"

namespace rankherd {

DeviceMesh DeviceMesh::Connect(ActorContext& context, const wire::Mesh& description, Use use,
                               at::Device device, bool for_graphs) {
  const Mesh shape = Mesh::Of(description.parallel());
  std::map<std::string, ProcessGroup> joined = {{"", ProcessGroup()}};
  const auto along = [&](MeshAxis axis) {
    const std::string name = GroupAlong(axis, shape, use, description.role(), context.rank()).name;
    if (!joined.contains(name))
      joined[name] =
          ProcessGroup::Join(context, name, device, for_graphs && axis == MeshAxis::kTensor);
    return joined[name];
  };
  // Tensor-parallel ranks each compute the hidden states, and must get the same bits, or they could
  // choose different experts. So they use the fused kernels only if all of them can.
  const bool has_kernels = ThisProcessor().gpu_kernels != nullptr;
  if (device.is_cuda() &&
      along(MeshAxis::kTensor).Agree(has_kernels ? 1 : 0, Reduction::kMin, "kernels") == 0)
    ThisProcessor().gpu_kernels = nullptr;
  return {.shape = shape,
          .rank = context.rank(),
          .device = device,
          .tensor = along(MeshAxis::kTensor),
          .context = along(MeshAxis::kContext),
          .experts = along(MeshAxis::kExpert),
          .pipeline = along(MeshAxis::kPipeline),
          .replicas = along(MeshAxis::kReplica),
          .expert_replicas = along(MeshAxis::kExpertReplica),
          .all = along(MeshAxis::kAll)};
}

void DeviceMesh::Settle() const {
  for (const ProcessGroup* group :
       {&tensor, &context, &experts, &pipeline, &replicas, &expert_replicas, &all})
    group->Settle();
}

void DeviceMesh::RunDrills(const Drills& drills) const {
  if (BeginDrill(drills, rank, wire::Drill::OOM))
    at::empty({kDrillAllocationBytes}, at::TensorOptions(device).dtype(at::kByte));
  if (BeginDrill(drills, rank, wire::Drill::DEVICE_ERROR)) {
    throw StatusError(ToStatus(
        DeviceError(device, "cudaLaunchKernel", /*code=*/719, "this failure was injected")));
  }
  rankherd::RunDrills(drills, rank);
  const ProcessGroup* largest =
      std::ranges::max({&replicas, &tensor, &context, &experts}, {}, &ProcessGroup::size);
  (largest->size() > 1 ? *largest : pipeline).ArmDrills(drills, rank);
}

}  // namespace rankherd
