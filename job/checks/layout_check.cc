#include "job/checks/layout_check.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>
#include <vector>

#include "common/status.h"
#include "common/text.h"
#include "job/gangs.h"
#include "job/wire_settings.h"
#include "models/trained_parts.h"

namespace rankherd {
namespace {

// Returns the largest `tp` that fits on one node. A slots_per_node of 1 is only the default and
// says nothing about the nodes, so the limit is then the model's head count.
int64_t MaxTpOnNode(const v1::JobSpec& job, const ModelConfig& config) {
  return job.resources().slots_per_node() > 1 ? job.resources().slots_per_node() : config.heads;
}

// Returns whether `role` can change to `ranks` ranks without overrides for the other roles.
bool MayResize(const v1::JobSpec& job, const RolePlan& role, int ranks) {
  if (ranks == 0 || ranks % job.scheduling().ranks_together() != 0) return false;
  return !IsColocated(job) || (role.name == "policy" && ranks % RolloutMesh(job).tp == 0 &&
                               ReferenceMesh(job) == role.mesh);
}

// Returns why `tp` is invalid, or an empty string if it is valid.
std::string ProblemOf(int tp, const v1::JobSpec& job, const ModelConfig& config) {
  if (config.heads % tp != 0)
    return absl::StrCat("does not divide the model's ", Count(config.heads, "query head"));
  if (!SuitsModel(tp, config))
    return absl::StrCat("neither divides the model's ", config.kv_heads,
                        " KV heads nor is a multiple of them");
  if (tp <= MaxTpOnNode(job, config)) return "";
  return absl::StrCat("does not fit in a node, as resources.slots_per_node is ",
                      job.resources().slots_per_node());
}

// Returns valid meshes that are close to the role's mesh. The first has the same number of ranks.
std::vector<Mesh> NearestMeshes(const v1::JobSpec& job, const RolePlan& role,
                                const ModelConfig& config) {
  const Mesh& asked = role.mesh;
  std::vector<int> sizes;
  for (int tp = 1; tp <= std::min<int64_t>(MaxTpOnNode(job, config), 1024); ++tp) {
    if (SuitsModel(tp, config)) sizes.push_back(tp);
  }
  std::ranges::stable_sort(sizes, {},
                           [&](int tp) { return std::abs(std::log(1.0 * tp / asked.tp)); });

  const auto keeps_ranks = [&](int tp) { return asked.dp * asked.tp % tp == 0; };
  const int tp = *std::ranges::find_if(sizes, keeps_ranks);
  const auto with = [&](int dp, int cp, int other_tp) {
    return Mesh{.dp = dp, .cp = cp, .tp = other_tp, .pp = asked.pp, .ep = asked.ep};
  };
  std::vector<Mesh> meshes = {with(asked.dp * asked.tp / tp, asked.cp, tp)};
  if (role.name != "rollout" && asked.tp % tp == 0)
    meshes.push_back(with(asked.dp, asked.cp * asked.tp / tp, tp));
  Mesh resized = with(asked.dp, asked.cp, sizes.front());
  if (job.has_resources() && IsColocated(job)) {
    resized.dp = job.resources().nodes() * (job.resources().slots_per_node() / resized.tp) /
                 (resized.cp * resized.pp);
  }
  if (resized.tp != tp && resized.dp % resized.least_dp() == 0 &&
      MayResize(job, role, resized.ranks()))
    meshes.push_back(resized);
  return meshes;
}

std::string Overrides(const RolePlan& role, const Mesh& mesh) {
  const std::string prefix = role.name + ".parallel.";
  std::string text = absl::StrCat(prefix, "tp=", mesh.tp);
  if (mesh.dp != role.mesh.dp) absl::StrAppend(&text, " ", prefix, "dp=", mesh.dp);
  if (mesh.cp != role.mesh.cp) absl::StrAppend(&text, " ", prefix, "cp=", mesh.cp);
  return text;
}

absl::Status CheckStagesAndExperts(const RolePlan& role, const ModelConfig& config) {
  const Mesh& mesh = role.mesh;
  const std::string key = role.name + ".parallel.";
  const int64_t given = std::reduce(mesh.stage_layers.begin(), mesh.stage_layers.end());
  if (mesh.stage_layers.empty() && mesh.pp > config.layers)
    return Invalid(key, "pp is ", mesh.pp, ", and the model has ", Count(config.layers, "layer"));
  if (!mesh.stage_layers.empty() && given != config.layers) {
    return Invalid(key, "stage_layers adds up to ", given, ", and the model has ",
                   Count(config.layers, "layer"));
  }
  if (mesh.ep > 1 && config.experts.layers.empty())
    return Invalid(key, "ep is ", mesh.ep, ", and the model has no experts; leave it at 1");
  if (mesh.ep > 1 && mesh.ep > config.experts.count) {
    return Invalid(key, "ep is ", mesh.ep, ", and the model has ",
                   Count(config.experts.count, "expert"));
  }
  return absl::OkStatus();
}

}  // namespace

bool SuitsModel(int tp, const ModelConfig& config) {
  return config.heads % tp == 0 && (config.kv_heads % tp == 0 || tp % config.kv_heads == 0);
}

absl::Status CheckLayouts(const v1::JobSpec& job, const ModelConfig& config) {
  if (job.rollout().cuda_graphs() && !config.experts.layers.empty()) {
    return Invalid(
        "rollout.cuda_graphs cannot capture a model with experts, whose work depends on its "
        "tokens");
  }
  RH_TRY(CheckLoraTargets(ForTraining(config, TrainedPartsOf(job))));
  std::vector<RolePlan> wrong = ModelRoles(job);
  for (const RolePlan& role : wrong) RH_TRY(CheckStagesAndExperts(role, config));
  std::erase_if(wrong, [&](const RolePlan& role) {
    const bool follows_policy = role.name == "reference" && role.mesh == PolicyMesh(job);
    return follows_policy || ProblemOf(role.mesh.tp, job, config).empty();
  });
  if (wrong.empty()) return absl::OkStatus();

  const RolePlan& first = wrong.front();
  std::string others;
  for (size_t i = 1; i < wrong.size(); ++i)
    others += " " + Overrides(wrong[i], NearestMeshes(job, wrong[i], config).front());
  std::string nearest;
  for (const Mesh& mesh : NearestMeshes(job, first, config)) {
    const bool resized = mesh.ranks() != first.mesh.ranks();
    if (resized && !others.empty()) continue;
    absl::StrAppend(&nearest, "\n  ", Overrides(first, mesh), others,
                    resized ? "  (" + Count(mesh.ranks(), "rank") + ")" : "");
  }
  return Invalid(first.name, ".parallel.tp is ", first.mesh.tp, ", which ",
                 ProblemOf(first.mesh.tp, job, config),
                 ". The nearest layouts that work:", nearest);
}

}  // namespace rankherd
