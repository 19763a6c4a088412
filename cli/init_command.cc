// This file implements `rankherd init`, which writes a starter job with its data and its reward.
#include <fcntl.h>

#include <iostream>
#include <map>

#include "cli/commands.h"
#include "common/file.h"
#include "common/status.h"
#include "common/text.h"

namespace rankherd {
namespace {

const std::map<std::string_view, std::string_view>& StarterFiles() {
  static const auto* const files = new std::map<std::string_view, std::string_view>{
#include "starter.inc"
  };
  return *files;
}

absl::Status WriteStarter(const fs::path& folder) {
  for (const auto& [name, contents] : StarterFiles()) {
    std::error_code absent;
    if (fs::exists(fs::symlink_status(folder / name, absent))) {
      return Invalid((folder / name).lexically_normal().string(),
                     " is already there, so nothing was written; name another folder");
    }
  }
  RH_TRY(MakeFolders(folder));
  for (const auto& [name, contents] : StarterFiles()) {
    RH_ASSIGN(const File file, File::Open(folder / name, O_WRONLY | O_CREAT | O_EXCL));
    RH_TRY(file.Write(contents));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ExitCode> InitCommand(const std::string& folder) {
  const fs::path path = folder.empty() ? "." : folder;
  RH_TRY(WriteStarter(path));
  for (const auto& [name, contents] : StarterFiles())
    std::cout << "wrote " << Printable((path / name).lexically_normal().string()) << "\n";
  std::cout << "next: rankherd run " << Printable((path / "job.yaml").lexically_normal().string())
            << "\n";
  return ExitCode::kDone;
}

}  // namespace rankherd
