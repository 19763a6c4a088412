#include "training/pinned_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "common/status.h"
#include "plan/data_files.h"
#include "rankherd/progress.h"
#include "training/run_folder.h"
#include "training/shipped_files.h"

namespace rankherd {
namespace {

// The result is under `root`, whatever the path is.
fs::path Under(const fs::path& root, const fs::path& path) {
  return root / (fs::path("/") / path).lexically_normal().relative_path();
}

bool IsFile(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

absl::Status WriteCopy(const fs::path& path, std::string_view contents) {
  RH_TRY(MakeFolders(path.parent_path()));
  // Any of them may be a program that a reward runs.
  RH_ASSIGN(const File file, File::Open(path, O_WRONLY | O_CREAT | O_TRUNC, 0700));
  ReportProgress();
  return file.Write(contents);
}

}  // namespace

std::string PinnedPath(const fs::path& copies, const std::string& path) {
  return !copies.empty() && IsFile(Under(copies, path)) ? Under(copies, path).string() : path;
}

absl::StatusOr<PinnedFiles> PinnedFiles::Pin(const wire::RunRequest& run,
                                             const fs::path& job_folder, const std::string& date) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo,
                          "copying the job's files to " + job_folder.string());
  PinnedFiles pinned(job_folder / "files");
  // It is written last, so the copies are whole if it is there.
  const fs::path record = job_folder / "files.pb";
  if (const auto bytes = ReadFile(record, 1 << 30);
      bytes.ok() && pinned.record_.ParseFromString(*bytes))
    return pinned;
  wire::RunRequest expanded = run;
  RH_TRY(ExpandDataFiles(*expanded.mutable_job()));
  pinned.record_.set_date(date);
  RH_TRY(StorageFailure(pinned.Copy(std::move(expanded))));
  RH_TRY(StorageFailure(ReplaceFile(record, pinned.record_.SerializeAsString())));
  return pinned;
}

absl::Status PinnedFiles::Copy(wire::RunRequest run) {
  RH_TRY(RemoveTree(copies_));
  RH_TRY(MakeFolders(copies_));
  // Those who may read the run folder need not be allowed to read its inputs.
  std::error_code unsupported;
  fs::permissions(copies_, fs::perms::owner_all, unsupported);
  // `run` sends nothing along. Those of its `files` that are beyond the limits stay in place.
  if (run.files().empty()) PackCode(run).IgnoreError();
  Paths others = DataFiles(run.job());
  if (const auto file = TemplateFile(run.job())) others.push_back(*file);
  for (const auto& [path, contents] : run.files()) {
    RH_TRY(WriteCopy(Under(copies_, path), contents));
    const bool is_listed = std::ranges::any_of(
        run.job().files(), [&](const std::string& listed) { return path.starts_with(listed); });
    if (is_listed || std::ranges::count(others, path) == 0) record_.add_code(path);
  }
  for (const std::string& path : others) {
    // One that cannot be read is refused later, with its key.
    if (!Exists(Under(copies_, path)) && IsFile(path) && access(path.c_str(), R_OK) == 0)
      RH_TRY(CopyFile(path, Under(copies_, path)));
  }
  for (const std::string& path : TrainFiles(run.job())) record_.add_train(path);
  for (const std::string& path : ValidationFiles(run.job())) record_.add_validation(path);
  return absl::OkStatus();
}

bool PinnedFiles::IsCodeInPlace() const {
  return std::ranges::all_of(record_.code(), [&](const std::string& path) {
    return ReadFile(path, kMaxShippedBytes) == ReadFile(Under(copies_, path), kMaxShippedBytes);
  });
}

absl::Status PinnedFiles::LayOutCode(const fs::path& scratch) const {
  // A driver that was killed with its agent has left its own.
  RH_TRY(RemoveTree(scratch));
  std::set<fs::path> folders;
  for (const std::string& path : record_.code()) {
    RH_ASSIGN(const std::string contents, ReadFile(Under(copies_, path), kMaxShippedBytes));
    RH_TRY(WriteCopy(Under(scratch, path), contents));
    folders.insert(fs::path(path).parent_path());
  }
  // A reward may open neighbours that were not sent, which this node has.
  std::error_code already_there;
  for (const fs::path& folder : folders) {
    for (const fs::path& neighbour : FolderEntries(folder))
      fs::create_symlink(neighbour, Under(scratch, neighbour), already_there);
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::JobSpec> PinnedFiles::Resolve(v1::JobSpec job, const fs::path& scratch) const {
  const DeclaredWait wait(DeclaredWait::Limit::kIo,
                          "reading the job's files in " + copies_.string());
  job.mutable_data()->clear_more_train();
  job.mutable_data()->clear_more_validation();
  ReplaceDataFiles(job, [&](const std::string& /*first*/, DataSplit split) {
    const auto& files = split == DataSplit::kTrain ? record_.train() : record_.validation();
    return Paths(files.begin(), files.end());
  });
  if (job.reward().empty() || (job.files().empty() && IsCodeInPlace())) return job;
  RH_TRY(StorageFailure(LayOutCode(scratch)));
  for (v1::JobSpec::Reward& term : *job.mutable_reward()) {
    const std::string file = RewardFile(term).value_or("");
    if (std::ranges::count(record_.code(), file) > 0)
      term.set_python(Under(scratch, file).string() + term.python().substr(file.size()));
  }
  return job;
}

fs::path PinnedFiles::Locate(const wire::RunRequest& run, const fs::path& written) const {
  fs::path path = run.job_folder() / written;
  bool is_copied = false;
  for (const auto& [listed, resolved] : run.written_files()) {
    const fs::path inside =
        written.lexically_normal().lexically_relative(fs::path(listed).lexically_normal());
    if (inside.empty() || *inside.begin() == "..") continue;
    path = inside == "." ? fs::path(resolved) : resolved / inside;
    is_copied = std::ranges::any_of(
        record_.code(), [&](const std::string& file) { return file.starts_with(resolved); });
  }
  return is_copied && Exists(Under(copies_, path)) ? Under(copies_, path)
                                                   : fs::path(PinnedPath(copies_, path));
}

}  // namespace rankherd
