#include "sharding/mesh.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"

namespace rankherd {

wire::Parallel Mesh::ToMessage() const {
  wire::Parallel parallel;
  parallel.set_dp(dp);
  parallel.set_cp(cp);
  parallel.set_tp(tp);
  parallel.set_sp(sp);
  parallel.set_zero(zero);
  parallel.set_pp(pp);
  parallel.set_ep(ep);
  parallel.mutable_stage_layers()->Add(stage_layers.begin(), stage_layers.end());
  return parallel;
}

std::string Describe(const Mesh& mesh) {
  std::string text = absl::StrCat("dp ", mesh.dp);
  if (mesh.cp > 1) absl::StrAppend(&text, " x cp ", mesh.cp);
  if (mesh.tp > 1) absl::StrAppend(&text, " x tp ", mesh.tp);
  if (mesh.pp > 1) absl::StrAppend(&text, " x pp ", mesh.pp);
  if (mesh.ep > 1) absl::StrAppend(&text, ", ep ", mesh.ep);
  if (mesh.sp) text += ", sp";
  if (mesh.zero > 0) absl::StrAppend(&text, ", zero ", mesh.zero);
  return text;
}

std::vector<NamedAxis> AxesOf(const Mesh& mesh) {
  std::vector<NamedAxis> axes = {{"pp", mesh.pp, mesh.stage_ranks()},
                                 {"dp", mesh.dp, mesh.cp * mesh.tp},
                                 {"cp", mesh.cp, mesh.tp},
                                 {"tp", mesh.tp, 1},
                                 {"ep", mesh.ep, 1}};
  std::erase_if(axes, [](const NamedAxis& axis) { return axis.size == 1; });
  return axes;
}

Partition Partition::Of(const Mesh& mesh, int zero) {
  // The fields are normalized, so that partitions that place every weight alike compare equal.
  return {.tp = mesh.tp,
          .replicas = mesh.replicas(),
          .divided = mesh.zero >= zero && std::max(mesh.replicas(), mesh.expert_replicas()) > 1,
          .pp = mesh.pp,
          .ep = mesh.ep == mesh.tp ? 1 : mesh.ep,
          .stage_layers = mesh.pp > 1 ? mesh.stage_layers : std::vector<int>()};
}

Partition Partition::OfWeights(const Mesh& mesh) {
  Partition weights = Of(mesh, 3);
  weights.whole_adapters = weights.divided;
  return weights;
}

Partition Partition::Trained() const {
  Partition trained = *this;
  trained.only_trained = true;
  return trained;
}

Partition Partition::Divided() const {
  Partition shards = *this;
  shards.divided = true;
  return shards;
}

MeshGroup GroupAlong(MeshAxis axis, const Mesh& mesh, Use use, std::string_view role, int rank) {
  const auto line = [&](std::string_view name, int size, int stride) {
    MeshGroup group;
    if (size == 1) return group;
    group.name = absl::StrCat(role, ".", name);
    if (size < mesh.ranks())
      absl::StrAppend(&group.name, ".", rank / (size * stride) * stride + rank % stride);
    const int first = rank - rank / stride % size * stride;
    group.ranks.reserve(size);
    for (int i = 0; i < size; ++i) group.ranks.push_back(first + i * stride);
    return group;
  };
  const bool trains = use == Use::kTraining;
  const bool needs_replicas = trains || mesh.zero == 3;
  const bool experts_apart = mesh.expert_ways() != mesh.tp;
  switch (axis) {
    case MeshAxis::kTensor:
      return line("tp", mesh.tp, 1);
    case MeshAxis::kContext:
      return line("cp", mesh.cp, mesh.tp);
    case MeshAxis::kReplica:
      return needs_replicas ? line("dp", mesh.replicas(), mesh.tp) : MeshGroup();
    case MeshAxis::kExpert:
      return line(experts_apart ? "ep" : "tp", mesh.expert_ways(), 1);
    case MeshAxis::kExpertReplica:
      if (!needs_replicas) return {};
      return line(experts_apart ? "edp" : "dp", mesh.expert_replicas(), mesh.expert_ways());
    case MeshAxis::kPipeline:
      return line("pp", mesh.pp, mesh.stage_ranks());
    case MeshAxis::kAll:
      // If one axis spans all ranks, its group is reused as the world group.
      const char* name = mesh.replicas() == mesh.ranks() ? "dp"
                         : mesh.tp == mesh.ranks()       ? "tp"
                         : mesh.pp == mesh.ranks()       ? "pp"
                                                         : "all";
      return trains ? line(name, mesh.ranks(), 1) : MeshGroup();
  }
  return {};
}

std::vector<MeshGroup> GroupsOf(const Mesh& mesh, Use use, std::string_view role) {
  std::vector<MeshGroup> groups;
  std::set<std::string> names;
  for (const MeshAxis axis :
       {MeshAxis::kTensor, MeshAxis::kContext, MeshAxis::kReplica, MeshAxis::kExpert,
        MeshAxis::kExpertReplica, MeshAxis::kPipeline, MeshAxis::kAll}) {
    std::vector<bool> covered(mesh.ranks());
    for (int rank = 0; rank < mesh.ranks(); ++rank) {
      if (covered[rank]) continue;
      MeshGroup group = GroupAlong(axis, mesh, use, role, rank);
      for (const int member : group.ranks) covered[member] = true;
      if (!group.name.empty() && names.insert(group.name).second)
        groups.push_back(std::move(group));
    }
  }
  return groups;
}

}  // namespace rankherd
