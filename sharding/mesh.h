// The arrangement of a role's ranks, and the collective groups that follow from it.
#pragma once

#include <cstdint>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

#include "rankherd/wire/parallel.pb.h"

namespace rankherd {

// Ranks count through tp fastest, then cp, dp and pp. So a tensor-parallel group is consecutive,
// and so is a stage. `ep` adds no ranks: so many consecutive ones of a stage divide its experts.
struct Mesh {
  // `parallel` is a wire::Parallel, or the message of the same shape in a job.
  template <class Parallel>
  static Mesh Of(const Parallel& parallel) {
    return {.dp = parallel.dp(),
            .cp = parallel.cp(),
            .tp = parallel.tp(),
            .sp = parallel.sp() && parallel.tp() > 1,
            .zero = parallel.zero(),
            .pp = parallel.pp(),
            .ep = parallel.ep(),
            .stage_layers = {parallel.stage_layers().begin(), parallel.stage_layers().end()}};
  }
  wire::Parallel ToMessage() const;

  bool operator==(const Mesh&) const = default;

  int ranks() const { return stage_ranks() * pp; }
  int stage_ranks() const { return dp * cp * tp; }
  // So many ranks work on the same micro-batches.
  int ranks_per_batch() const { return cp * tp * pp; }
  // So many ranks compute with the same slice of the weights. ZeRO divides state among them.
  int replicas() const { return dp * cp; }
  // Without `ep`, it is the tensor-parallel ranks that divide the experts.
  int expert_ways() const { return ep > 1 ? ep : tp; }
  int expert_replicas() const { return stage_ranks() / expert_ways(); }
  // `ep` divides a stage's ranks if `dp` is a multiple of this.
  int least_dp() const { return ep / std::gcd(ep, cp * tp); }

  int stage(int rank) const { return rank / stage_ranks(); }
  int dp_index(int rank) const { return rank / (cp * tp) % dp; }
  int cp_index(int rank) const { return rank / tp % cp; }

  int dp = 1;
  int cp = 1;
  int tp = 1;
  bool sp = false;
  int zero = 0;
  int pp = 1;
  int ep = 1;
  // By stage. Empty: as even as can be.
  std::vector<int> stage_layers = {};
};

// "dp 2 x tp 4 x pp 2, ep 8, sp, zero 3"
std::string Describe(const Mesh& mesh);

// A rank's index along it is rank / stride % size.
struct NamedAxis {
  std::string_view name;
  int size;
  int stride;
};

// Those with more than one rank, the slowest first.
std::vector<NamedAxis> AxesOf(const Mesh& mesh);

// How one kind of state, such as weights or gradients, is spread over a mesh.
struct Partition {
  // For state that ZeRO divides from stage `zero` on.
  static Partition Of(const Mesh& mesh, int zero);
  static Partition OfOptimizer(const Mesh& mesh) { return Of(mesh, 1); }
  static Partition OfGradients(const Mesh& mesh) { return Of(mesh, 2).Trained(); }
  static Partition OfWeights(const Mesh& mesh) { return Of(mesh, 3); }

  // The same without the blocks that are frozen, which have neither gradients nor moments.
  Partition Trained() const;
  // The same with one shard for each replica.
  Partition Divided() const;

  bool operator==(const Partition&) const = default;
  int ranks() const { return stage_ranks() * pp; }
  int stage_ranks() const { return tp * replicas; }
  int expert_ways() const { return ep > 1 ? ep : tp; }

  int tp = 1;
  int replicas = 1;
  // Each replica has one shard of each block, and not the whole.
  bool divided = false;
  bool only_trained = false;
  // As in Mesh.
  int pp = 1;
  int ep = 1;
  std::vector<int> stage_layers = {};
};

enum class MeshAxis : uint8_t {
  kTensor,
  kContext,
  kReplica,
  kExpert,
  kExpertReplica,
  kPipeline,
  kAll
};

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
