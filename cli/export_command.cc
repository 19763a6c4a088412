// This file implements `rankherd export`, which converts a checkpoint to a Hugging Face folder. It
// needs neither a cluster nor LibTorch.
#include <iostream>

#include "cli/commands.h"
#include "common/status.h"
#include "common/text.h"
#include "storage/checkpoint_reader.h"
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

}  // namespace

absl::StatusOr<ExitCode> ExportCommand(const std::string& source, const std::string& to) {
  RH_ASSIGN(const std::vector<fs::path> checkpoints, CheckpointsNamedBy(source));
  fs::path target = fs::absolute(to).lexically_normal();
  if (!target.has_filename()) target = target.parent_path();
  std::error_code unreadable;
  if (fs::path real = fs::canonical(target, unreadable); !unreadable) target = std::move(real);
  if (Exists(target) && !(Exists(target / ".") && fs::is_empty(target, unreadable)))
    return Invalid(target.string(), " already holds something; remove it, or pass another --to");
  for (const fs::path& checkpoint : checkpoints) {
    absl::Status status = ExportCheckpoint(checkpoint, target);
    if (status.ok()) {
      std::cout << Printable(
                       absl::StrCat("exported ", checkpoint.string(), " to ", target.string()))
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
