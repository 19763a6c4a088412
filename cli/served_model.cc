#include "cli/served_model.h"

#include "cli/commands.h"
#include "common/status.h"
#include "training/run/run_folder.h"

namespace rankherd {
namespace {

absl::Status SetText(Setting& root, std::string_view key, const std::string& text) {
  return Assign(root, key,
                {.kind = Setting::Kind::kScalar,
                 .key = {},
                 .scalar = text,
                 .quoted = true,
                 .children = {},
                 .origin = root.origin,
                 .base = root.base});
}

// A run's own chat template is already part of the model that it exports.
absl::Status AdoptPromptKeys(const fs::path& run, Setting& root) {
  const fs::path path = run / "job.yaml";
  if (!Exists(path)) return absl::OkStatus();
  RH_ASSIGN(const std::string text, ReadFile(path, kMaxJobFileBytes));
  RH_ASSIGN(const Setting job, ParseSettings(text, path.string(), run));
  for (const char* key :
       {"data.system_prompt", "data.chat_template_kwargs", "data.min_pixels", "data.max_pixels"}) {
    if (const Setting* value = job.At(key)) RH_TRY(Assign(root, key, *value));
  }
  return absl::OkStatus();
}

bool HasCurrentExport(const fs::path& run) {
  std::error_code missing;
  const auto exported = fs::last_write_time(run / "model/config.json", missing);
  if (missing) return false;
  const CheckpointStore checkpoints = RunFolder::CheckpointsIn(run);
  const std::vector<int> steps = checkpoints.Steps().value_or(std::vector<int>());
  return steps.empty() || fs::last_write_time(checkpoints.PathOf(steps.front()) / "manifest.json",
                                              missing) <= exported;
}

}  // namespace

absl::StatusOr<std::string> TrainedModelIn(const std::string& source, const fs::path& scratch) {
  const fs::path path = fs::absolute(source);
  if (!Exists(path / "manifest.json") && !RunFolder::HoldsRun(path)) return "";
  const fs::path model = (HasCurrentExport(path) ? path : scratch) / "model";
  if (!Exists(model)) {
    ExportArguments arguments;
    arguments.to = model.string();
    arguments.is_incidental = true;
    RH_TRY(ExportCommand(source, arguments));
  }
  return model.string();
}

absl::StatusOr<Setting> SettingsForServing(const std::string& source, const fs::path& scratch) {
  Setting root;
  root.kind = Setting::Kind::kMap;
  root.origin = "the command";
  root.base = fs::current_path();
  RH_TRY(SetText(root, "name", source));
  RH_ASSIGN(const std::string trained, TrainedModelIn(source, scratch));
  RH_TRY(SetText(root, "model", trained.empty() ? source : trained));
  const fs::path path = fs::absolute(source);
  if (!trained.empty())
    RH_TRY(AdoptPromptKeys(Exists(path / "manifest.json") ? path / "../.." : path, root));
  return root;
}

}  // namespace rankherd
