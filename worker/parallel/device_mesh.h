// DeviceMesh holds one rank's position in its role's mesh, and its process group along each axis.
#pragma once

#include "models/layout/weight_layout.h"
#include "rankherd/wire/model.pb.h"
#include "sharding/mesh.h"
#include "worker/parallel/process_group.h"

namespace rankherd {

// A default DeviceMesh is a single rank on the CPU.
struct DeviceMesh {
  // Connects the process groups, and blocks until all ranks of the role have joined. If
  // `for_graphs` is set, CUDA graphs can capture the tensor-parallel collectives.
  static DeviceMesh Connect(ActorContext& context, const wire::Mesh& description, Use use,
                            at::Device device, bool for_graphs = false);

  // Waits until the collectives of all groups are complete and checked. Call it before a result
  // leaves the actor. See Communicator::Settle().
  void Settle() const;

  // Injects the faults that `drills` assign to this rank. A skipped or misshapen collective is
  // injected into the rank's largest group, or into the pipeline group if the others have one rank.
  void RunDrills(const Drills& drills) const;

  // WaysOf() returns the tensor-parallel or expert-parallel group that splits a block. ReplicasOf()
  // returns the data-parallel ranks that hold the same part of the block.
  const ProcessGroup& WaysOf(const BlockLayout& block) const {
    return block.kind == BlockLayout::Kind::kExperts ? experts : tensor;
  }
  const ProcessGroup& ReplicasOf(const BlockLayout& block) const {
    return block.kind == BlockLayout::Kind::kExperts ? expert_replicas : replicas;
  }

  Mesh shape = {};
  int rank = 0;
  at::Device device = at::kCPU;
  ProcessGroup tensor = {};
  ProcessGroup context = {};
  // Without expert parallelism, `experts` is the same group as `tensor`, and `expert_replicas` is
  // the same group as `replicas`.
  ProcessGroup experts = {};
  ProcessGroup pipeline = {};
  // In a forward-only model, these three groups are connected only if ZeRO 3 needs them.
  ProcessGroup replicas = {};
  ProcessGroup expert_replicas = {};
  ProcessGroup all = {};
};

}  // namespace rankherd
