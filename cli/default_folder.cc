#include "cli/default_folder.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"
#include "job/job_file.h"
#include "re2/re2.h"
#include "training/run/run_folder.h"
#include "training/run/start_requests.h"

namespace rankherd {
namespace {

std::string StemOf(const std::string& name) { return IsPlainName(name) ? name : "job"; }

fs::path Numbered(const std::string& name, int number) {
  return fs::absolute("runs") /
         absl::StrCat(StemOf(name), number == 1 ? "" : absl::StrCat("-", number));
}

// Returns whether `folder` belongs to a job that is not called `name`. The folder's name cannot
// tell: runs/sweep-2 may be the second run of "sweep" or the first run of "sweep-2".
bool IsOfAnotherJob(const fs::path& folder, const std::string& name) {
  const absl::StatusOr<std::string> own = NameOfJob(folder / "job.yaml", {});
  return own.ok() && *own != name;
}

// Returns the default run folders of the job called `name`, keyed by number. runs/NAME is number 1.
std::map<int, fs::path> RunFoldersOf(const std::string& name) {
  const RE2 numbered(RE2::QuoteMeta(StemOf(name)) + R"(-([1-9]\d{0,5}))");
  std::map<int, fs::path> folders;
  for (const fs::path& entry : FolderEntries(fs::absolute("runs"))) {
    int number = 1;
    const std::string found = entry.filename().string();
    if (found == StemOf(name) || RE2::FullMatch(found, numbered, &number)) {
      if (Exists(entry / ".") && !IsOfAnotherJob(entry, name)) folders[number] = entry;
    }
  }
  return folders;
}

}  // namespace

absl::StatusOr<fs::path> NewRunFolder(const std::string& name) {
  RH_TRY(MakeFolders("runs"));
  const std::map<int, fs::path> earlier = RunFoldersOf(name);
  int number = earlier.empty() ? 1 : earlier.rbegin()->first + 1;
  // Creating a folder is atomic, so two commands that start at once get different numbers.
  for (std::error_code error; !fs::create_directory(Numbered(name, number), error); ++number) {
    if (error && error != std::errc::file_exists) RH_TRY(MakeFolders(Numbered(name, number)));
  }
  return Numbered(name, number);
}

std::optional<fs::path> LatestRunFolder(const std::string& name) {
  std::vector<fs::path> folders;
  // Every folder under runs/ is checked, because --out may have given a run of this job any name.
  std::ranges::copy_if(FolderEntries(fs::absolute("runs")), std::back_inserter(folders),
                       [&](const fs::path& folder) {
                         return RunFolder::HoldsRun(folder) &&
                                NameOfJob(folder / "job.yaml", {}).value_or("") == name;
                       });
  for (const auto& [number, folder] : RunFoldersOf(name)) folders.push_back(folder);
  std::optional<fs::path> latest;
  absl::Time latest_start = absl::InfinitePast();
  for (const fs::path& folder : folders) {
    absl::Time start = RunFolder::LastStartIn(folder);
    if (const auto request = LatestStartRequest(folder)) start = std::max(start, request->time);
    if (start < latest_start || start == absl::InfinitePast()) continue;
    latest = folder;
    latest_start = start;
  }
  return latest;
}

}  // namespace rankherd
