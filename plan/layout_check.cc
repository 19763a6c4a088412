#include "plan/layout_check.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "common/status.h"
#include "common/text.h"
#include "plan/gangs.h"

namespace rankherd {
namespace {

// Of consecutive ranks that a node can take. One slot is only the default, and says nothing.
int64_t MostTogether(const v1::JobSpec& job, const ModelConfig& config) {
  return job.resources().slots_per_node() > 1 ? job.resources().slots_per_node() : config.heads;
}

// Whether the other roles would follow `role` to another count of ranks.
bool MayChangeSize(const v1::JobSpec& job, const RolePlan& role) {
  if (job.scheduling().ranks_together() > 1) return false;
  return !IsColocated(job) ||
         (role.name == "policy" && RolloutMesh(job).tp == 1 && ReferenceMesh(job) == role.mesh);
}

std::vector<Mesh> NearestMeshes(const v1::JobSpec& job, const RolePlan& role,
                                const ModelConfig& config) {
  const Mesh& asked = role.mesh;
  std::vector<int> sizes;
  for (int tp = 1; tp <= std::min<int64_t>(MostTogether(job, config), 1024); ++tp) {
    if (SuitsModel(tp, config)) sizes.push_back(tp);
  }
  std::ranges::stable_sort(sizes, {},
                           [&](int tp) { return std::abs(std::log(1.0 * tp / asked.tp)); });

  const auto keeps_ranks = [&](int tp) { return asked.dp * asked.tp % tp == 0; };
  const int tp = *std::ranges::find_if(sizes, keeps_ranks);
  std::vector<Mesh> meshes = {{.dp = asked.dp * asked.tp / tp, .cp = asked.cp, .tp = tp}};
  if (role.name != "rollout" && asked.tp % tp == 0)
    meshes.push_back({.dp = asked.dp, .cp = asked.cp * asked.tp / tp, .tp = tp});
  if (sizes.front() != tp && MayChangeSize(job, role))
    meshes.push_back({.dp = asked.dp, .cp = asked.cp, .tp = sizes.front()});
  return meshes;
}

std::string Overrides(const RolePlan& role, const Mesh& mesh) {
  const std::string prefix = role.name + ".parallel.";
  std::string text = absl::StrCat(prefix, "tp=", mesh.tp);
  if (mesh.dp != role.mesh.dp) absl::StrAppend(&text, " ", prefix, "dp=", mesh.dp);
  if (mesh.cp != role.mesh.cp) absl::StrAppend(&text, " ", prefix, "cp=", mesh.cp);
  if (mesh.ranks() != role.mesh.ranks())
    absl::StrAppend(&text, "  (", Count(mesh.ranks(), "rank"), ")");
  return text;
}

}  // namespace

bool SuitsModel(int tp, const ModelConfig& config) {
  return config.heads % tp == 0 && (config.kv_heads % tp == 0 || tp % config.kv_heads == 0);
}

absl::Status CheckLayouts(const v1::JobSpec& job, const ModelConfig& config) {
  for (const RolePlan& role : ModelRoles(job)) {
    const int tp = role.mesh.tp;
    std::string problem;
    if (config.heads % tp != 0) {
      problem = absl::StrCat("does not divide the model's ", Count(config.heads, "query head"));
    } else if (!SuitsModel(tp, config)) {
      problem = absl::StrCat("neither divides the model's ", config.kv_heads,
                             " KV heads nor is a multiple of them");
    } else if (tp > MostTogether(job, config)) {
      problem = absl::StrCat("does not fit in a node, as resources.slots_per_node is ",
                             job.resources().slots_per_node());
    } else {
      continue;
    }
    absl::StrAppend(&problem, ". The nearest layouts that work:");
    for (const Mesh& mesh : NearestMeshes(job, role, config))
      absl::StrAppend(&problem, "\n  ", Overrides(role, mesh));
    return Invalid(role.name, ".parallel.tp is ", tp, ", which ", problem);
  }
  return absl::OkStatus();
}

}  // namespace rankherd
