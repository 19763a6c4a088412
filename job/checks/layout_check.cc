#include "job/checks/layout_check.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <string>
#include <vector>

#include "common/status.h"
#include "common/text.h"
#include "job/gangs.h"
#include "models/layers/layer_kinds.h"
#include "models/trained_parts.h"

namespace rankherd {
namespace {

// Returns the largest `tp` that fits on one node. A slots_per_node of 1 is only the default and
// says nothing about the nodes.
int MaxTpOnNode(const v1::JobSpec& job) {
  const int slots = job.resources().slots_per_node();
  return slots > 1 ? slots : std::numeric_limits<int>::max();
}

std::string WhyNotSplit(const ModelConfig& config, int tp) {
  for (const LayerSpec& layer : config.layers) {
    std::string why =
        std::visit([&](const auto& spec) { return WhyNotSplit(spec, tp); }, layer.mixer);
    if (!why.empty()) return why;
  }
  return "";
}

// Returns whether `role` can change to `ranks` ranks without overrides for the other roles.
bool MayResize(const v1::JobSpec& job, const RoleSpec& role, int ranks) {
  if (ranks == 0 || ranks % job.scheduling().ranks_together() != 0) return false;
  const auto can_follow = [&](const RoleSpec& other) {
    return other.mesh == role.mesh || ranks % other.mesh.ranks_per_batch() == 0;
  };
  return !IsColocated(job) ||
         (role.kind == RoleSpec::Kind::kPolicy && std::ranges::all_of(ModelRoles(job), can_follow));
}

// Returns why `tp` is invalid, or an empty string if it is valid.
std::string ProblemOf(int tp, const v1::JobSpec& job, const ModelConfig& config) {
  std::string why = WhyNotSplit(config, tp);
  if (!why.empty() || tp <= MaxTpOnNode(job)) return why;
  return absl::StrCat("does not fit in a node, as resources.slots_per_node is ",
                      job.resources().slots_per_node());
}

// Returns valid meshes that are close to the role's mesh. The first has the same number of ranks.
std::vector<Mesh> NearestMeshes(const v1::JobSpec& job, const RoleSpec& role,
                                const ModelConfig& config) {
  const Mesh& asked = role.mesh;
  std::vector<int> sizes;
  for (int tp = 1; tp <= std::min(MaxTpOnNode(job), 1024); ++tp) {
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
  if (role.kind != RoleSpec::Kind::kRollout && asked.tp % tp == 0)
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

std::string Overrides(const RoleSpec& role, const Mesh& mesh) {
  const std::string prefix = role.key + ".parallel.";
  std::string text = absl::StrCat(prefix, "tp=", mesh.tp);
  if (mesh.dp != role.mesh.dp) absl::StrAppend(&text, " ", prefix, "dp=", mesh.dp);
  if (mesh.cp != role.mesh.cp) absl::StrAppend(&text, " ", prefix, "cp=", mesh.cp);
  return text;
}

absl::Status CheckStagesAndExperts(const RoleSpec& role, const ModelConfig& config) {
  const Mesh& mesh = role.mesh;
  const std::string key = role.key + ".parallel.";
  const int64_t layers = std::ssize(config.layers);
  const MoeSpec* experts = config.experts();
  const int64_t given = std::reduce(mesh.stage_layers.begin(), mesh.stage_layers.end());
  if (mesh.stage_layers.empty() && mesh.pp > layers)
    return Invalid(key, "pp is ", mesh.pp, ", and the model has ", Count(layers, "layer"));
  if (!mesh.stage_layers.empty() && given != layers) {
    return Invalid(key, "stage_layers adds up to ", given, ", and the model has ",
                   Count(layers, "layer"));
  }
  if (mesh.ep > 1 && experts == nullptr)
    return Invalid(key, "ep is ", mesh.ep, ", and the model has no experts; leave it at 1");
  if (mesh.ep > 1 && mesh.ep > experts->count) {
    return Invalid(key, "ep is ", mesh.ep, ", and the model has ", Count(experts->count, "expert"));
  }
  return absl::OkStatus();
}

}  // namespace

bool SuitsModel(int tp, const ModelConfig& config) { return WhyNotSplit(config, tp).empty(); }

absl::Status CheckLayouts(const v1::JobSpec& job, const RoleConfigs& configs) {
  RH_TRY(CheckLoraTargets(configs.at("policy")));
  if (job.policy().routing_replay() && configs.at("policy").experts() == nullptr)
    return Invalid("policy.routing_replay is true, and the model has no experts; leave it out");
  std::vector<RoleSpec> wrong = ModelRoles(job);
  for (const RoleSpec& role : wrong) RH_TRY(CheckStagesAndExperts(role, configs.at(role.name)));
  std::erase_if(wrong, [&](const RoleSpec& role) {
    const bool may_follow =
        role.kind == RoleSpec::Kind::kReference || role.kind == RoleSpec::Kind::kCritic;
    const bool follows_policy = may_follow && role.model.empty() && role.mesh == PolicyMesh(job);
    return follows_policy || ProblemOf(role.mesh.tp, job, configs.at(role.name)).empty();
  });
  if (wrong.empty()) return absl::OkStatus();

  const RoleSpec& first = wrong.front();
  const ModelConfig& config = configs.at(first.name);
  std::string others;
  for (size_t i = 1; i < wrong.size(); ++i)
    others +=
        " " + Overrides(wrong[i], NearestMeshes(job, wrong[i], configs.at(wrong[i].name)).front());
  std::string nearest;
  for (const Mesh& mesh : NearestMeshes(job, first, config)) {
    const bool resized = mesh.ranks() != first.mesh.ranks();
    if (resized && !others.empty()) continue;
    absl::StrAppend(&nearest, "\n  ", Overrides(first, mesh), others,
                    resized ? "  (" + Count(mesh.ranks(), "rank") + ")" : "");
  }
  return Invalid(first.key, ".parallel.tp is ", first.mesh.tp, ", which ",
                 ProblemOf(first.mesh.tp, job, config),
                 ". The nearest layouts that work:", nearest);
}

}  // namespace rankherd
