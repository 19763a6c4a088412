#include "job/drills.h"

#include <map>
#include <ranges>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "common/actor_names.h"
#include "common/status.h"
#include "common/text.h"
#include "job/files/python_code.h"
#include "job/gangs.h"
#include "re2/re2.h"

namespace rankherd {
namespace {

std::map<std::string, int> RanksByRole(const v1::JobSpec& job) {
  std::map<std::string, int> ranks = {{std::string(kDriverRole), 1}};
  if (!job.reward().empty()) ranks["reward"] = RewardRanks(job);
  if (job.has_episode()) ranks[std::string(kConversationRole)] = 1;
  for (const GangPlan& gang : PlanGangs(job)) {
    for (const std::string& role : gang.roles) ranks[role] = gang.size;
  }
  if (!HasPythonDriver(job)) return ranks;
  for (const v1::JobSpec::Workers& workers : job.workers()) ranks[workers.name()] = workers.slots();
  return ranks;
}

bool IsPythonActor(const std::string& role, const v1::JobSpec& job) {
  return std::ranges::any_of(job.workers(), [&](const auto& own) { return own.name() == role; });
}

bool MakesCollectives(const std::string& role, const v1::JobSpec& job) {
  if (IsPythonActor(role, job)) return RanksByRole(job).at(role) > 1;
  if (role == "rollout" && !RolloutSharesWeights(job)) return true;
  return std::ranges::any_of(ModelRoles(job), [&](const RoleSpec& own) {
    return own.name == role && !GroupsOf(own.mesh, own.use(), role).empty();
  });
}

bool IsTrained(const std::string& role, const v1::JobSpec& job) {
  return std::ranges::any_of(
      ModelRoles(job), [&](const RoleSpec& own) { return own.name == role && own.is_trained(); });
}

absl::Status CheckDrill(const wire::Drill& drill, const v1::JobSpec& job) {
  if (!HasModel(job) && !HasPythonDriver(job))
    return Invalid("only built-in actors and Python actors can rehearse, and this job has none");
  const std::map<std::string, int> ranks = RanksByRole(job);
  if (!ranks.contains(drill.role())) {
    return Invalid("this job's roles are ", absl::StrJoin(std::views::keys(ranks), ", "));
  }
  if (drill.rank() >= ranks.at(drill.role())) {
    return Invalid(drill.role(), " has ", Count(ranks.at(drill.role()), "rank"),
                   ", counted from 0");
  }
  if (drill.step() < 1) return Invalid("steps count from 1");
  if (job.has_steps() && drill.step() > job.steps())
    return Invalid("the job has ", Count(job.steps(), "step"));

  if ((drill.kind() == wire::Drill::SKIP_COLLECTIVE || drill.kind() == wire::Drill::WRONG_SHAPE) &&
      !MakesCollectives(drill.role(), job)) {
    return Invalid(
        drill.role(),
        " makes no collectives here; a trained model or a Python actor does with several "
        "ranks, the other models with tp, cp, pp, ep or zero 3, and the rollout with `placement: "
        "separate`");
  }
  if (drill.kind() == wire::Drill::NON_FINITE && !IsTrained(drill.role(), job))
    return Invalid("only the policy and a critic have gradients");
  if (drill.kind() == wire::Drill::NON_FINITE && job.has_steps() &&
      job.steps() - drill.step() + 1 < job.optimizer().non_finite_steps()) {
    return Invalid("the job ends before optimizer.non_finite_steps have passed");
  }
  if (IsPythonActor(drill.role(), job) &&
      (drill.kind() == wire::Drill::DEVICE_ERROR || drill.kind() == wire::Drill::CORRUPT))
    return Invalid("this drill is only for the built-in models");
  if (drill.role() != kDriverRole && drill.role() != "reward" && drill.role() != kConversationRole)
    return absl::OkStatus();
  if (drill.kind() == wire::Drill::DEVICE_ERROR) return Invalid(drill.role(), " has no device");
  if (drill.kind() == wire::Drill::CORRUPT) return Invalid(drill.role(), " has no weights");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<wire::Drill> ParseDrill(std::string_view text, const v1::JobSpec& job) {
  const std::string context = absl::StrCat("--inject ", text);
  std::string kind_name;
  std::string role;
  int rank = 0;
  int step = 0;
  if (!RE2::FullMatch(text, R"((\w+):(\w+)/(\d+)@(\d+))", &kind_name, &role, &rank, &step)) {
    return Invalid(context, ": write KIND:ROLE/RANK@STEP, such as hang:policy/1@5");
  }
  wire::Drill::Kind kind = wire::Drill::CRASH;
  if (!wire::Drill::Kind_Parse(absl::AsciiStrToUpper(kind_name), &kind)) {
    std::vector<std::string> kinds(wire::Drill::Kind_ARRAYSIZE);
    for (int known = 0; known < std::ssize(kinds); ++known)
      kinds[known] = absl::AsciiStrToLower(wire::Drill::Kind_Name(known));
    return Invalid(context, ": the kinds are ", absl::StrJoin(kinds, ", "));
  }
  wire::Drill drill;
  drill.set_kind(kind);
  drill.set_role(role);
  drill.set_rank(rank);
  drill.set_step(step);
  if (const absl::Status status = CheckDrill(drill, job); !status.ok())
    return Prefixed(context, status);
  return drill;
}

}  // namespace rankherd
