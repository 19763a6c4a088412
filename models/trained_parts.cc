#include "models/trained_parts.h"

#include <fcntl.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/json_file.h"
#include "common/status.h"
#include "models/layout/weight_layout.h"

namespace rankherd {
namespace {

constexpr int64_t kMaxRank = 1024;

std::set<std::string> TargetsIn(ModelConfig model) {
  model.lora.reset();
  return WeightLayout(std::move(model)).lora_targets;
}

// PEFT turns each of these features off with null, false, "none" or an empty collection.
absl::Status CheckPlainLora(const nlohmann::json& config, const fs::path& path) {
  if (config.value("peft_type", nlohmann::json()) != "LORA")
    return Invalid(path.string(), ": peft_type must be LORA");
  for (const char* key : {"use_dora", "use_qalora", "bias", "lora_bias", "fan_in_fan_out",
                          "modules_to_save", "trainable_token_indices", "layers_to_transform",
                          "layer_replication", "alora_invocation_tokens", "arrow_config"}) {
    const nlohmann::json value = config.value(key, nlohmann::json());
    if (!value.empty() && value != false && value != "none")
      return Invalid(path.string(), ": ", key, " is set, and only plain LoRA is supported");
  }
  // With other initializations, such as PiSSA, PEFT also changes the base when it loads the
  // adapter.
  const nlohmann::json start = config.value("init_lora_weights", nlohmann::json());
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal") {
    return Invalid(path.string(), ": init_lora_weights is ", start.dump(),
                   ", which needs a changed base; convert the adapter to plain LoRA with PEFT");
  }
  for (const auto& [key, usual] :
       {std::pair("rank_pattern", "r"), {"alpha_pattern", "lora_alpha"}}) {
    for (const nlohmann::json& value : config.value(key, nlohmann::json())) {
      if (value != config.value(usual, nlohmann::json()))
        return Invalid(path.string(), ": ", key, " is set, and all adapters must have the same ",
                       usual);
    }
  }
  return absl::OkStatus();
}

// The targets are taken from the tensors' names, because target_modules may be a regular
// expression.
absl::StatusOr<std::set<std::string>> TargetsOfFolder(const fs::path& folder,
                                                      const nlohmann::json& config) {
  const fs::path path = folder / kAdapterWeightsFile;
  if (!Exists(path)) return Invalid(folder.string(), " has no ", kAdapterWeightsFile);
  RH_ASSIGN(const File file, File::Open(path, O_RDONLY));
  int64_t bytes = 0;
  RH_TRY(file.ReadAt(0, &bytes, sizeof bytes));
  RH_ASSIGN(const std::string text,
            file.ReadAt(sizeof bytes, std::clamp<int64_t>(bytes, 0, kMaxJsonBytes)));
  RH_ASSIGN(const nlohmann::json header, ParseJsonObject(text, path.string()));
  std::set<std::string> targets;
  for (const auto& [name, entry] : header.items()) {
    const std::vector<std::string> words = absl::StrSplit(name, '.');
    if (name.ends_with(".lora_A.weight") && !absl::StrContains(name, ".experts."))
      targets.insert(words[words.size() - 3]);
  }
  const std::string parameters = config.value("target_parameters", nlohmann::json()).dump();
  if (absl::StrContains(parameters, "gate_up_proj")) targets.insert(kExpertsGateUp);
  if (absl::StrContains(parameters, "down_proj")) targets.insert(kExpertsDown);
  if (targets.empty()) return Invalid(path.string(), " holds no adapter of a supported layer");
  return targets;
}

}  // namespace

ModelConfig ForTraining(ModelConfig model, const stored::TrainedParts& parts) {
  if (model.vision) model.vision->frozen = parts.freeze_vision() || parts.has_lora();
  if (!parts.has_lora()) return model;
  std::set<std::string> targets(parts.lora().targets().begin(), parts.lora().targets().end());
  if (targets.erase(kAllLoraTargets) > 0) targets.merge(TargetsIn(model));
  model.lora = {parts.lora().rank(), parts.lora().alpha(), std::move(targets)};
  return model;
}

bool HasUntrainedTensors(const ModelConfig& model) {
  return !model.files.unused.empty() ||
         std::ranges::any_of(WeightLayout(model).blocks, &BlockLayout::frozen);
}

absl::Status CheckLoraTargets(const ModelConfig& model) {
  if (!model.lora) return absl::OkStatus();
  const std::set<std::string> known = TargetsIn(model);
  for (const std::string& target : model.lora->targets) {
    if (known.contains(target)) continue;
    return Invalid("policy.lora.targets has ", target, ", and the model's layers have ",
                   absl::StrJoin(known, ", "));
  }
  return absl::OkStatus();
}

std::string DescribeLora(const ModelConfig& model) {
  if (!model.lora) return "null";
  return absl::StrCat("rank ", model.lora->rank, " with alpha ", model.lora->alpha, " on ",
                      absl::StrJoin(model.lora->targets, ", "));
}

absl::StatusOr<PeftFolder> ReadPeftFolder(const fs::path& folder) {
  const fs::path path = folder / kAdapterConfigFile;
  if (!Exists(path)) return Invalid(folder.string(), " has no ", kAdapterConfigFile);
  RH_ASSIGN(nlohmann::json config, ReadJsonObject(path));
  RH_TRY(CheckPlainLora(config, path));
  const nlohmann::json rank = config["r"];
  const nlohmann::json alpha = config["lora_alpha"];
  if (!rank.is_number_integer() || rank < 1 || rank > kMaxRank || !alpha.is_number() || alpha <= 0)
    return Invalid(path.string(), ": r must be from 1 to ", kMaxRank, ", and lora_alpha above 0");

  PeftFolder found;
  found.lora.set_rank(rank);
  // Rank-stabilized LoRA divides alpha by the root of the rank, and plain LoRA by the rank.
  found.lora.set_alpha(alpha.get<double>() *
                       (config["use_rslora"] == true ? std::sqrt(rank.get<double>()) : 1));
  RH_ASSIGN(const std::set<std::string> targets, TargetsOfFolder(folder, config));
  found.lora.mutable_targets()->Add(targets.begin(), targets.end());
  if (const nlohmann::json& base = config["base_model_name_or_path"]; base.is_string())
    found.base = base;
  if (!found.base.empty() && config["revision"].is_string())
    absl::StrAppend(&found.base, "@", config["revision"].get<std::string>());
  return found;
}

std::string PeftConfigOf(const ModelConfig& model, const std::string& base) {
  const LoraConfig lora = model.lora.value_or(LoraConfig());
  std::vector<std::string> modules;
  nlohmann::json parameters;
  for (const std::string& target : lora.targets) {
    if (target.starts_with("experts.")) {
      parameters.push_back("mlp." + target);
    } else {
      modules.push_back(target);
    }
  }
  const size_t at = base.starts_with('/') ? std::string::npos : base.find('@');
  nlohmann::json config = {{"peft_type", "LORA"},
                           {"task_type", "CAUSAL_LM"},
                           {"base_model_name_or_path", base.substr(0, at)},
                           {"r", lora.rank},
                           {"lora_alpha", lora.alpha},
                           {"lora_dropout", 0.0},
                           {"bias", "none"},
                           {"inference_mode", true},
                           {"target_modules", modules},
                           {"target_parameters", parameters}};
  if (at != std::string::npos) config["revision"] = base.substr(at + 1);
  // Without these, PEFT doubles both for the experts whenever gate_proj and up_proj are targets.
  if (lora.targets.contains(kExpertsGateUp)) {
    config["rank_pattern"][kExpertsGateUp] = lora.rank;
    config["alpha_pattern"][kExpertsGateUp] = lora.alpha;
  }
  // A bare name would also match the modules of a vision tower, or be taken to mean the experts.
  if (!modules.empty() && (model.files.is_multimodal || model.experts() != nullptr)) {
    config["target_modules"] =
        absl::StrCat(model.files.is_multimodal ? ".*language_model" : ".*",
                     R"(\.layers\.\d+\.(self_attn|linear_attn|mlp|mlp\.shared_experts?)\.()",
                     absl::StrJoin(modules, "|"), ")");
  }
  return config.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

}  // namespace rankherd
