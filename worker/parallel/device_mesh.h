// One rank's place in its role's mesh, connected to its peers along each axis.
#pragma once

#include "plan/mesh.h"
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

  // Causes this rank's faults. A mistake in a collective is made in its largest group.
  void RunDrills(const Drills& drills) const;

  Mesh shape = {};
  int rank = 0;
  at::Device device = at::kCPU;
  Group tensor = {};
  Group context = {};
  // In a model that only runs forward, these two are connected only as far as ZeRO 3 needs them.
  Group replicas = {};
  Group all = {};
};

}  // namespace rankherd
