// One rank's place in its role's mesh, connected to its peers along each axis.
#pragma once

#include "models/layout/weight_layout.h"
#include "rankherd/wire/model.pb.h"
#include "sharding/mesh.h"
#include "worker/parallel/process_group.h"

namespace rankherd {

// By default, a single rank.
struct DeviceMesh {
  // Waits for all ranks of the role.
  static DeviceMesh Connect(ActorContext& context, const wire::Mesh& description, Use use,
                            at::Device device);

  // Before a result leaves the actor; see Communicator::Settle().
  void Settle() const;

  // Causes this rank's faults. A mistake in a collective is made in its largest group, or else
  // between stages.
  void RunDrills(const Drills& drills) const;

  // The ranks that divide a block, and those that have the same part of it.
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
  // Without `ep`, this and `expert_replicas` are `tensor` and `replicas`.
  ProcessGroup experts = {};
  ProcessGroup pipeline = {};
  // In a model that only runs forward, these three are connected only as far as ZeRO 3 needs them.
  ProcessGroup replicas = {};
  ProcessGroup expert_replicas = {};
  ProcessGroup all = {};
};

}  // namespace rankherd
