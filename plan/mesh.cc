#include "plan/mesh.h"

#include <set>

#include "absl/strings/str_cat.h"

namespace rankherd {

Mesh Mesh::Of(const v1::JobSpec::Parallel& parallel) {
  return {.dp = parallel.dp(),
          .cp = parallel.cp(),
          .tp = parallel.tp(),
          .sp = parallel.sp() && parallel.tp() > 1,
          .zero = parallel.zero()};
}

Mesh Mesh::Of(const v1::JobSpec::RolloutParallel& parallel) {
  return {.dp = parallel.dp(), .tp = parallel.tp(), .zero = parallel.zero()};
}

v1::JobSpec::Parallel Mesh::ToMessage() const {
  v1::JobSpec::Parallel parallel;
  parallel.set_dp(dp);
  parallel.set_cp(cp);
  parallel.set_tp(tp);
  parallel.set_sp(sp);
  parallel.set_zero(zero);
  return parallel;
}

std::string Describe(const Mesh& mesh) {
  std::string text = absl::StrCat("dp ", mesh.dp);
  if (mesh.cp > 1) absl::StrAppend(&text, " x cp ", mesh.cp);
  if (mesh.tp > 1) absl::StrAppend(&text, " x tp ", mesh.tp);
  if (mesh.sp) text += ", sp";
  if (mesh.zero > 0) absl::StrAppend(&text, ", zero ", mesh.zero);
  return text;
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
  switch (axis) {
    case MeshAxis::kTensor:
      return line("tp", mesh.tp, 1);
    case MeshAxis::kContext:
      return line("cp", mesh.cp, mesh.tp);
    case MeshAxis::kReplica:
      return trains || mesh.zero == 3 ? line("dp", mesh.replicas(), mesh.tp) : MeshGroup();
    case MeshAxis::kAll:
      // Where one axis spans all ranks, its group serves for both.
      const char* name = mesh.tp == 1 ? "dp" : mesh.replicas() == 1 ? "tp" : "all";
      return trains ? line(name, mesh.ranks(), 1) : MeshGroup();
  }
  return {};
}

std::vector<MeshGroup> GroupsOf(const Mesh& mesh, Use use, std::string_view role) {
  std::vector<MeshGroup> groups;
  std::set<std::string> names;
  for (const MeshAxis axis :
       {MeshAxis::kTensor, MeshAxis::kContext, MeshAxis::kReplica, MeshAxis::kAll}) {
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
