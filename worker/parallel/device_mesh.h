// One rank's place in its role's mesh, connected to its peers along each axis.
#pragma once

#include "plan/mesh.h"
#include "plan/weight_layout.h"
#include "rankherd/wire/actors.pb.h"
#include "worker/parallel/group.h"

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
  const Group& WaysOf(const BlockLayout& block) const {
    return block.kind == BlockLayout::Kind::kExperts ? experts : tensor;
  }
  const Group& ReplicasOf(const BlockLayout& block) const {
    return block.kind == BlockLayout::Kind::kExperts ? expert_replicas : replicas;
  }

  Mesh shape = {};
  int rank = 0;
  at::Device device = at::kCPU;
  Group tensor = {};
  Group context = {};
  // Without `ep`, this and `expert_replicas` are `tensor` and `replicas`.
  Group experts = {};
  Group pipeline = {};
  // In a model that only runs forward, these three are connected only as far as ZeRO 3 needs them.
  Group replicas = {};
  Group expert_replicas = {};
  Group all = {};
};

}  // namespace rankherd
