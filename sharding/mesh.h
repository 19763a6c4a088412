// This file describes a role's device mesh, and the collective groups that follow from it.
#pragma once

#include <cstdint>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

#include "rankherd/wire/parallel.pb.h"

namespace rankherd {

// A Mesh gives the degrees of data (dp), context (cp), tensor (tp), pipeline (pp) and expert (ep)
// parallelism. `sp` turns on Megatron's sequence parallelism, and `zero` is the ZeRO stage.
//
// The tp index varies fastest with the rank, then cp, dp and pp. A tensor-parallel group is
// therefore a range of consecutive ranks, and so is a pipeline stage. `ep` adds no ranks: each
// group of `ep` consecutive ranks within a stage splits that stage's experts.
struct Mesh {
  // `parallel` is a wire::Parallel or a v1::JobSpec::Parallel, which have the same fields.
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
  // Returns the number of ranks that work together on each micro-batch.
  int ranks_per_batch() const { return cp * tp * pp; }
  // Returns the number of ranks that compute with the same slice of the weights. ZeRO shards state
  // across these replicas, which include the context-parallel ranks.
  int replicas() const { return dp * cp; }
  // Returns the number of ranks that split a layer's experts. Without expert parallelism, the
  // tensor-parallel ranks split them.
  int expert_ways() const { return ep > 1 ? ep : tp; }
  int expert_replicas() const { return stage_ranks() / expert_ways(); }
  // Returns the smallest `dp` for which `ep` divides a stage's rank count. Every valid `dp` is a
  // multiple of it.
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
  // The number of layers in each pipeline stage. If this is empty, the layers are spread as evenly
  // as possible.
  std::vector<int> stage_layers = {};
};

// Returns a description such as "dp 2 x tp 4 x pp 2, ep 8, sp, zero 3".
std::string Describe(const Mesh& mesh);

// A NamedAxis is one dimension of a mesh. A rank's index along it is rank / stride % size.
struct NamedAxis {
  std::string_view name;
  int size;
  int stride;
};

// Returns the mesh's axes that have more than one rank, with the slowest-varying axis first.
std::vector<NamedAxis> AxesOf(const Mesh& mesh);

// A Partition says how one kind of state, such as weights or gradients, is sharded over a mesh.
struct Partition {
  // Returns the partition of state that ZeRO shards at stage `zero` and above.
  static Partition Of(const Mesh& mesh, int zero);
  static Partition OfOptimizer(const Mesh& mesh) { return Of(mesh, 1).Trained(); }
  static Partition OfGradients(const Mesh& mesh) { return Of(mesh, 2).Trained(); }
  static Partition OfWeights(const Mesh& mesh);

  // Returns a copy that leaves out frozen blocks, which have no gradients and no optimizer state.
  Partition Trained() const;
  // Returns a copy in which each replica holds one ZeRO shard.
  Partition Divided() const;

  bool operator==(const Partition&) const = default;
  int ranks() const { return stage_ranks() * pp; }
  int stage_ranks() const { return tp * replicas; }
  int expert_ways() const { return ep > 1 ? ep : tp; }

  int tp = 1;
  int replicas = 1;
  // If this is true, each replica holds one ZeRO shard of each block rather than the whole block.
  bool divided = false;
  bool only_trained = false;
  // If this is true, LoRA adapters are held whole even if `divided` is set. They are too small to
  // be worth an all-gather in every pass.
  bool whole_adapters = false;
  // These three fields mean the same as the fields of Mesh with the same names.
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

// Use says whether a model is trained. A forward-only model needs fewer collective groups.
enum class Use : uint8_t { kForward, kTraining };

struct MeshGroup {
  // The group's name, such as "policy.tp.3". It is empty if the axis needs no communication.
  std::string name;
  std::vector<int> ranks;
};

// Returns the collective group of the ranks that differ from `rank` only along `axis`.
MeshGroup GroupAlong(MeshAxis axis, const Mesh& mesh, Use use, std::string_view role, int rank);

// Returns every collective group of the mesh, over all ranks and axes, without duplicates.
std::vector<MeshGroup> GroupsOf(const Mesh& mesh, Use use, std::string_view role);

}  // namespace rankherd
