// This file implements `rankherd export`, which converts a checkpoint to a Hugging Face folder. It
// needs neither a cluster nor LibTorch.
#include <iostream>

#include "cli/commands.h"
#include "common/status.h"
#include "common/text.h"
#include "storage/checkpoint_reader.h"
#include "training/recovery/identity.h"
#include "training/run/run_folder.h"

namespace rankherd {
namespace {

// Returns the checkpoints that `source` refers to, newest first. `source` may be one checkpoint, a
// run folder or a folder of checkpoints.
absl::StatusOr<std::vector<fs::path>> CheckpointsNamedBy(const fs::path& source) {
  if (Exists(source / "manifest.json")) return std::vector{source};
  const CheckpointStore shelf =
      Exists(source / "checkpoints") ? RunFolder::CheckpointsIn(source) : CheckpointStore(source);
  std::vector<fs::path> paths;
  for (const int step : shelf.Steps().value_or(std::vector<int>()))
    paths.push_back(shelf.PathOf(step));
  if (paths.empty())
    return Invalid(source.string(), " is no checkpoint, and no run folder that has one");
  return paths;
}

// A checkpoint leaves out frozen weights, so they must come from the very model that was trained.
absl::Status CheckBase(const fs::path& base, const stored::Checkpoint& manifest) {
  if (!Exists(base)) {
    return Invalid("the checkpoint leaves out the frozen weights of ", manifest.base().name(),
                   ", and there is no folder ", base.string(), "; pass that model as --base");
  }
  RH_ASSIGN(const ModelConfig config, ReadModelConfig(base));
  RH_ASSIGN(const Identity found, IdentityOfWeights(base, config));
  for (const auto& [name, value] : found) {
    if (manifest.identity().contains(name) && manifest.identity().at(name) == value) continue;
    return Invalid(base.string(), " has other weights than ", manifest.base().name(),
                   " had when the run started; pass that model as --base");
  }
  return absl::OkStatus();
}

absl::Status Export(const fs::path& checkpoint, const fs::path& target,
                    const ExportArguments& arguments) {
  RH_ASSIGN(const stored::Checkpoint manifest, ReadManifest(checkpoint));
  if (arguments.adapter && !manifest.trained().has_lora())
    return Invalid("--adapter needs a run with policy.lora, and ", checkpoint.string(),
                   " has none");
  ExportPlan plan = {.descriptions = checkpoint,
                     .base_name = manifest.base().name(),
                     .options = {.bf16 = arguments.dtype == "bf16"}};
  if (manifest.identity().contains(kWeightsChecksum))
    plan.base_checksum = manifest.identity().at(kWeightsChecksum);
  (arguments.adapter ? plan.adapter : plan.model) = target;
  if (manifest.has_base() && !arguments.adapter) {
    plan.base = arguments.base.empty() ? manifest.base().folder() : arguments.base;
    RH_TRY(CheckBase(plan.base, manifest));
  }
  return ExportCheckpoint(manifest, plan);
}

}  // namespace

absl::StatusOr<ExitCode> ExportCommand(const std::string& source,
                                       const ExportArguments& arguments) {
  RH_ASSIGN(const std::vector<fs::path> checkpoints, CheckpointsNamedBy(source));
  fs::path target = fs::absolute(arguments.to).lexically_normal();
  if (!target.has_filename()) target = target.parent_path();
  std::error_code unreadable;
  if (fs::path real = fs::canonical(target, unreadable); !unreadable) target = std::move(real);
  if (Exists(target) && !(Exists(target / ".") && fs::is_empty(target, unreadable)))
    return Invalid(target.string(), " already holds something; remove it, or pass another --to");
  for (const fs::path& checkpoint : checkpoints) {
    absl::Status status = Export(checkpoint, target, arguments);
    if (status.ok()) {
      (arguments.is_incidental ? std::cerr : std::cout)
          << Printable(absl::StrCat("exported ", checkpoint.string(), " to ", target.string()))
          << "\n";
      break;
    }
    if (!absl::IsDataLoss(status) || checkpoint == checkpoints.back()) return status;
    std::cerr << "warning: " << Printable(status.message())
              << "; trying the checkpoint before it\n";
  }
  return ExitCode::kDone;
}

}  // namespace rankherd
