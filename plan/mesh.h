// The arrangement of a role's ranks, and the collective groups that follow from it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "rankherd/v1/job.pb.h"

namespace rankherd {

// Ranks count through tp fastest, then cp, then dp, so that a tensor-parallel group is consecutive.
struct Mesh {
  static Mesh Of(const v1::JobSpec::Parallel& parallel);
  static Mesh Of(const v1::JobSpec::RolloutParallel& parallel);
  v1::JobSpec::Parallel ToMessage() const;

  bool operator==(const Mesh&) const = default;

  int ranks() const { return dp * cp * tp; }
  // So many consecutive ranks work on the same micro-batches.
  int ranks_per_batch() const { return cp * tp; }
  // So many ranks compute with the same slice of the weights. ZeRO divides state among them.
  int replicas() const { return dp * cp; }

  int dp_index(int rank) const { return rank / ranks_per_batch(); }
  int cp_index(int rank) const { return rank / tp % cp; }
  int tp_index(int rank) const { return rank % tp; }

  int dp = 1;
  int cp = 1;
  int tp = 1;
  bool sp = false;
  int zero = 0;
};

// "dp 2 x tp 4, sp, zero 3"
std::string Describe(const Mesh& mesh);

// How one kind of state, such as weights or gradients, is spread over a mesh.
struct Partition {
  // For state that ZeRO divides from `stage` on.
  static Partition Of(const Mesh& mesh, int stage) {
    return {mesh.tp, mesh.replicas(), mesh.zero >= stage && mesh.replicas() > 1};
  }
  static Partition OfOptimizer(const Mesh& mesh) { return Of(mesh, 1); }
  static Partition OfGradients(const Mesh& mesh) { return Of(mesh, 2); }
  static Partition OfWeights(const Mesh& mesh) { return Of(mesh, 3); }

  bool operator==(const Partition&) const = default;
  int ranks() const { return tp * replicas; }

  int tp = 1;
  int replicas = 1;
  // Each replica has one shard of each block, and not the whole.
  bool divided = false;
};

enum class MeshAxis : uint8_t { kTensor, kContext, kReplica, kAll };

// A model that only runs forward needs fewer groups than one that is trained.
enum class Use : uint8_t { kForward, kTraining };

struct MeshGroup {
  // As in "policy.tp.3". Empty if the ranks along that axis have nothing to say to each other.
  std::string name;
  std::vector<int> ranks;
};

// The ranks that differ from `rank` only along `axis`.
MeshGroup GroupAlong(MeshAxis axis, const Mesh& mesh, Use use, std::string_view role, int rank);

// Those of all ranks and axes, each once.
std::vector<MeshGroup> GroupsOf(const Mesh& mesh, Use use, std::string_view role);

}  // namespace rankherd
