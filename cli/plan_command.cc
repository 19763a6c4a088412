// This file implements `rankherd plan`, which shows a job's layout and estimated memory use. It
// needs only the job file and the model's config.
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>
#include <numeric>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "agent/gpus.h"
#include "batch/work_sizes.h"
#include "cli/commands.h"
#include "cli/submission.h"
#include "cli/table.h"
#include "common/actor_names.h"
#include "common/math.h"
#include "common/os/memory_limit.h"
#include "common/status.h"
#include "common/text.h"
#include "job/estimate/memory_estimate.h"
#include "job/gangs.h"
#include "models/layout/weight_layout.h"
#include "scheduler/placement.h"
#include "sharding/pipeline.h"
#include "training/data/inputs.h"

namespace rankherd {
namespace {

constexpr double kGibibyte = 1 << 30;
constexpr double kAssumedGpuBytes = 80 * kGibibyte;

struct JobPlan {
  const v1::JobSpec& spec;
  RoleConfigs configs;
  SlotKind slot;
  std::vector<GangPlan> gangs = PlanGangs(spec);
  std::vector<GangMemory> memory = EstimateMemory(spec, configs, slot);
};

SlotKind SlotFor(const v1::JobSpec& spec, std::optional<double> gpu_gib) {
  if (spec.device() == "cpu" || (spec.device() == "auto" && !gpu_gib && CountGpus() == 0))
    return {false, static_cast<double>(HostMemoryLimit())};
  if (gpu_gib) return {true, *gpu_gib * kGibibyte};
  const std::optional<v1::GpuLoad> local = CountGpus() > 0 ? Gpus::Find().Read(0) : std::nullopt;
  return {true, local ? static_cast<double>(local->memory_bytes()) : kAssumedGpuBytes};
}

int64_t CountParameters(ModelConfig model) {
  model.lora.reset();
  const WeightLayout layout(std::move(model));
  std::vector<Slice> slices = layout.HeldSlices();
  std::erase_if(slices,
                [&](const Slice& slice) { return layout.blocks[slice.buffer].is_constant; });
  return CountElements(slices);
}

// Places the job's gangs on the idle nodes that its `resources` key describes. Without that key,
// they are placed on one node with enough slots.
std::variant<Placement, NoPlacement> PlaceOnResources(const JobPlan& plan) {
  const bool given = plan.spec.has_resources();
  const int slots = given ? plan.spec.resources().slots_per_node() : TotalSlots(plan.spec);
  std::vector<NodeCapacity> nodes(given ? plan.spec.resources().nodes() : 1);
  for (size_t i = 0; i < nodes.size(); ++i) {
    nodes[i] = {.name = absl::StrFormat("%*d", absl::StrCat(nodes.size() - 1).size(), i),
                .slots = slots,
                .free_slots = std::vector<int>(slots)};
    std::iota(nodes[i].free_slots.begin(), nodes[i].free_slots.end(), 0);
  }
  Demand demand;
  for (const GangPlan& gang : plan.gangs) demand.gangs.push_back({gang.size, gang.together});
  for (const v1::JobSpec::Workers& own : plan.spec.workers())
    demand.gangs.push_back({own.slots(), own.ranks_together()});
  return Place(demand, nodes);
}

// Describes some ranks of a role and their mesh coordinates, as in "policy/8-15 (dp 0, cp 1, tp
// 0-7)".
std::string DescribeRanks(const RoleSpec& role, const std::vector<int>& ranks) {
  std::vector<std::string> axes;
  for (const auto& [name, size, stride] : AxesOf(role.mesh)) {
    std::set<int> found;
    for (const int rank : ranks) found.insert(rank / stride % size);
    const bool is_range =
        found.size() > 1 && *found.rbegin() - *found.begin() + 1 == std::ssize(found);
    axes.push_back(is_range ? absl::StrCat(name, " ", *found.begin(), "-", *found.rbegin())
                            : absl::StrCat(name, " ", absl::StrJoin(found, ",")));
  }
  std::vector<v1::ActorRef> actors(ranks.size());
  for (size_t i = 0; i < ranks.size(); ++i) {
    actors[i].set_role(role.name);
    actors[i].set_rank(ranks[i]);
  }
  return ListActors(actors) + (axes.empty() ? "" : " (" + absl::StrJoin(axes, ", ") + ")");
}

std::string RenderPlacement(const JobPlan& plan, const Placement& placement) {
  constexpr size_t kMostNodes = 16;
  const std::vector<RoleSpec> roles = ModelRoles(plan.spec);
  std::map<std::string, std::vector<std::vector<int>>> by_node;
  Table table = {{"NODE"}};
  for (size_t role = 0; role < roles.size(); ++role) {
    table.front().push_back(absl::AsciiStrToUpper(roles[role].name));
    const std::vector<Seat>& seats = placement.gangs[IsColocated(plan.spec) ? 0 : role];
    for (int rank = 0; rank < std::ssize(seats); ++rank)
      by_node.try_emplace(seats[rank].node, roles.size()).first->second[role].push_back(rank);
  }
  for (const auto& [node, ranks] : by_node) {
    if (table.size() > kMostNodes)
      return absl::StrCat(RenderTable(table), "and ", by_node.size() - kMostNodes, " more\n");
    table.push_back({node});
    for (size_t role = 0; role < roles.size(); ++role)
      table.back().push_back(ranks[role].empty() ? "-" : DescribeRanks(roles[role], ranks[role]));
  }
  return RenderTable(table);
}

// Returns the host memory that a rank's snapshots take, with their copies on its buddy.
double SnapshotBytes(const JobPlan& plan, const GangMemory& memory) {
  if (!plan.spec.recovery().snapshots()) return 0;
  const bool has_buddy =
      plan.spec.has_resources() && plan.spec.resources().slots_per_node() < TotalSlots(plan.spec);
  return kSnapshotGenerations * (has_buddy ? 2 : 1) * memory.shard_bytes;
}

std::string RenderMemory(const JobPlan& plan, const GangPlan& gang, const GangMemory& memory) {
  const std::string ranks = memory.fullest_rank
                                ? absl::StrCat("rank ", *memory.fullest_rank, ", the fullest,")
                                : "each rank";
  Table table = {{absl::StrCat("Memory of ", ranks, " of ", ListSome(gang.roles), ":"), "", ""}};
  for (const auto& [name, bytes, key] : memory.held) table.push_back({"  " + name, Bytes(bytes)});
  table.push_back({"  held throughout", Bytes(memory.held_bytes())});
  for (const auto& [phase, bytes, key] : memory.working)
    table.push_back({"  peak in " + phase, Bytes(memory.held_bytes() + bytes)});
  if (memory.host_bytes > 0) table.push_back({"  and in host buffers", Bytes(memory.host_bytes)});
  if (const double bytes = SnapshotBytes(plan, memory); bytes > 0)
    table.push_back({"  and in snapshots on the host", Bytes(bytes)});
  const std::string title = std::exchange(table.front().front(), "");
  return title + RenderTable(table);
}

// Lists the job's own driver and workers. No memory is shown, because it cannot be estimated for
// them.
std::string RenderWorkers(const v1::JobSpec& spec) {
  Table table = {{"WORKERS", "SLOTS", "PROGRAM"}};
  for (const v1::JobSpec::Workers& own : spec.workers())
    table.push_back(
        {own.name(), absl::StrCat(own.slots()), own.has_program() ? own.program() : spec.driver()});
  return absl::StrCat("driver ", spec.driver(), "\n",
                      spec.workers().empty() ? "" : RenderTable(table));
}

nlohmann::ordered_json WorkersAsJson(const v1::JobSpec& spec) {
  nlohmann::ordered_json json = nlohmann::ordered_json::object();
  for (const v1::JobSpec::Workers& own : spec.workers())
    json[own.name()] = {{"slots", own.slots()}};
  return json;
}

std::string RenderPlanWithoutModel(const v1::JobSpec& spec, bool json) {
  if (json) {
    return nlohmann::ordered_json{{"slots", TotalSlots(spec)}, {"workers", WorkersAsJson(spec)}}
               .dump() +
           "\n";
  }
  return Printable(absl::StrCat(spec.name(), ": ", Count(TotalSlots(spec), "slot"), ", no model\n",
                                RenderWorkers(spec)));
}

std::string DescribeWithStages(const Mesh& mesh, const ModelConfig& model) {
  std::string text = Describe(mesh);
  if (mesh.pp > 1) {
    absl::StrAppend(
        &text, "; stages of ",
        absl::StrJoin(LayersOfStages(std::ssize(model.layers), mesh.pp, mesh.stage_layers), " + "),
        " layers");
  }
  if (model.experts() != nullptr && mesh.expert_ways() > 1) {
    absl::StrAppend(&text, "; ", DivideUp(model.experts()->count, mesh.expert_ways()), " of ",
                    model.experts()->count, " experts a rank");
  }
  return text;
}

std::string DescribeStep(const v1::JobSpec& spec) {
  const v1::JobSpec::Data& data = spec.data();
  if (IsSupervised(spec)) {
    return absl::StrCat(Count(data.prompts_per_step(), "row"), " of up to ",
                        data.max_prompt_tokens(), " tokens");
  }
  return absl::StrFormat("%s x %s, of up to %d + %d tokens",
                         Count(data.prompts_per_step(), "prompt"),
                         Count(spec.grpo().samples_per_prompt(), "sample"),
                         data.max_prompt_tokens(), spec.rollout().max_new_tokens());
}

std::string RenderPlan(const JobPlan& plan, const Placement* placement) {
  const v1::JobSpec& spec = plan.spec;
  const auto parameters = static_cast<double>(CountParameters(plan.configs.at("policy")));
  std::string text = absl::StrFormat(
      "%s: %s, with %.3g %s parameters\n%s, in %s; %s, %s\n"
      "a step has %s\n\n",
      spec.name(), spec.model(), parameters / (parameters >= 1e9 ? 1e9 : 1e6),
      parameters >= 1e9 ? "billion" : "million",
      plan.slot.gpu ? "on GPUs of " + Bytes(plan.slot.bytes) : "on the CPU",
      ComputesInBf16(spec, plan.slot.gpu) ? "bf16" : "fp32", spec.placement(),
      Count(TotalSlots(spec), "slot"), DescribeStep(spec));
  Table meshes = {{"ROLE", "RANKS", "MESH"}};
  for (const RoleSpec& role : ModelRoles(spec)) {
    meshes.push_back({role.name, absl::StrCat(role.mesh.ranks()),
                      DescribeWithStages(role.mesh, plan.configs.at(role.name))});
    if (!role.model.empty()) meshes.back().back() += "; " + role.model;
  }
  if (RolloutSharesWeights(spec)) meshes.back().back() += "; uses the policy's weights in place";
  if (spec.policy().has_lora()) {
    absl::StrAppend(&meshes[1].back(), "; LoRA of rank ", spec.policy().lora().rank(),
                    HasKlTerm(spec) ? ", and the reference when its adapters are off" : "");
  }
  text += RenderTable(meshes);
  if (spec.has_driver()) text += "\n" + RenderWorkers(spec);
  if (placement != nullptr) text += "\n" + RenderPlacement(plan, *placement);
  for (size_t gang = 0; gang < plan.gangs.size(); ++gang)
    text += "\n" + RenderMemory(plan, plan.gangs[gang], plan.memory[gang]);
  return text;
}

nlohmann::ordered_json PlanAsJson(const JobPlan& plan) {
  nlohmann::ordered_json json = {{"parameters", CountParameters(plan.configs.at("policy"))},
                                 {"device", plan.slot.gpu ? "cuda" : "cpu"},
                                 {"slots", TotalSlots(plan.spec)}};
  if (plan.spec.has_driver()) json["workers"] = WorkersAsJson(plan.spec);
  const std::vector<RoleSpec> roles = ModelRoles(plan.spec);
  for (size_t index = 0; index < roles.size(); ++index) {
    const Mesh& mesh = roles[index].mesh;
    const GangMemory& memory = plan.memory[IsColocated(plan.spec) ? 0 : index];
    nlohmann::ordered_json& role = json["roles"][roles[index].name] = {
        {"ranks", mesh.ranks()},
        {"dp", mesh.dp},
        {"cp", mesh.cp},
        {"tp", mesh.tp},
        {"pp", mesh.pp},
        {"ep", mesh.ep},
        {"stage_layers", LayersOfStages(std::ssize(plan.configs.at(roles[index].name).layers),
                                        mesh.pp, mesh.stage_layers)},
        {"sp", mesh.sp},
        {"zero", mesh.zero},
        {"held_bytes", std::round(memory.held_bytes())},
        {"host_bytes", std::round(memory.host_bytes)},
        {"snapshot_bytes", std::round(SnapshotBytes(plan, memory))}};
    for (const auto& [phase, bytes, key] : memory.working)
      role["peak_bytes"][phase] = std::round(memory.held_bytes() + bytes);
  }
  return json;
}

// Returns advice on which settings would reduce the largest part of a rank's memory.
std::string MemoryAdvice(const JobPlan& plan, const GangMemory& memory) {
  const MemoryPart working = std::ranges::max(memory.working, {}, &MemoryPart::bytes);
  const bool holds_most = memory.held_bytes() > working.bytes;
  const MemoryPart largest =
      holds_most ? std::ranges::max(memory.held, {}, &MemoryPart::bytes) : working;
  const std::vector<RoleSpec> roles = ModelRoles(plan.spec);
  const RoleSpec& role = *std::ranges::find(roles, largest.key, &RoleSpec::key);
  const std::string parallel = role.key + ".parallel";
  if (holds_most) {
    if (!role.is_trained()) return "raise " + parallel + ".tp, or set its zero to 3";
    if (role.mesh.zero == 3) return "use more ranks, or set policy.offload";
    const bool experts_can_spread =
        plan.configs.at(role.name).experts() != nullptr && role.mesh.expert_replicas() > 1;
    return absl::StrCat("raise ", parallel, experts_can_spread ? ".ep or zero" : ".zero or pp",
                        ", or use more ranks");
  }
  if (role.kind == RoleSpec::Kind::kRollout)
    return "lower rollout.memory_fraction, or raise rollout.parallel.tp";
  const std::string lower = "lower " + role.key + ".micro_batch_tokens";
  if (!role.is_trained()) return lower + ", or raise its cp";
  return plan.spec.policy().activation_checkpointing()
             ? lower + ", or raise " + parallel + ".cp, or tp with sp"
             : "set policy.activation_checkpointing";
}

void WarnOfMemory(const JobPlan& plan) {
  double all_bytes = 0;
  for (size_t gang = 0; gang < plan.gangs.size(); ++gang) {
    const double peak = plan.memory[gang].peak_bytes();
    all_bytes += (peak + plan.memory[gang].host_bytes) * plan.gangs[gang].size;
    if (!plan.slot.gpu || peak <= kUsableShareOfGpu * plan.slot.bytes) continue;
    std::cerr << "warning: " << (plan.memory[gang].fullest_rank ? "a" : "each") << " rank of "
              << ListSome(plan.gangs[gang].roles) << " may need " << Bytes(peak) << " of its "
              << Bytes(plan.slot.bytes) << ", and CUDA and NCCL take some too; "
              << MemoryAdvice(plan, plan.memory[gang]) << "\n";
  }
  if (!plan.slot.gpu && !plan.spec.has_resources() && all_bytes > plan.slot.bytes) {
    std::cerr << "warning: all ranks together may need " << Bytes(all_bytes)
              << ", and this machine has " << Bytes(plan.slot.bytes) << "\n";
  }
}

}  // namespace

absl::StatusOr<ExitCode> PlanCommand(const JobArguments& arguments, std::optional<double> gpu_gib,
                                     bool json) {
  if (gpu_gib && std::isnan(*gpu_gib)) return Invalid("--gpu-memory must be a number");
  RH_ASSIGN(const LoadedJob loaded, LoadJob(arguments));
  const JobFile& job = loaded.job;
  if (!HasModel(job.spec)) {
    PrintWarnings(job);
    std::cout << RenderPlanWithoutModel(job.spec, json);
    return ExitCode::kDone;
  }
  RH_ASSIGN(RoleConfigs configs, JobInputs::LoadConfigs(job.spec));
  PrintWarnings(job);
  const JobPlan plan = {job.spec, std::move(configs), SlotFor(job.spec, gpu_gib)};
  const std::variant<Placement, NoPlacement> placed = PlaceOnResources(plan);
  const Placement* placement = std::get_if<Placement>(&placed);
  std::cout << (json ? PlanAsJson(plan).dump() + "\n" : Printable(RenderPlan(plan, placement)))
            << std::flush;
  if (placement == nullptr) {
    std::cerr << "warning: `resources` is too little; the job would wait for "
              << std::get<NoPlacement>(placed).reason << "\n";
  }
  WarnOfMemory(plan);
  return ExitCode::kDone;
}

}  // namespace rankherd
