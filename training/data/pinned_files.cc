#include "training/data/pinned_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "common/status.h"
#include "common/text.h"
#include "job/files/data_files.h"
#include "job/files/python_code.h"
#include "job/files/shipped_files.h"
#include "job/job_secrets.h"
#include "rankherd/progress.h"
#include "training/run/run_folder.h"

namespace rankherd {
namespace {

// Appends `path` to `root`. The result is inside `root` even if `path` is absolute or contains
// "..".
fs::path Under(const fs::path& root, const fs::path& path) {
  return root / (fs::path("/") / path).lexically_normal().relative_path();
}

bool IsFile(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

absl::Status WriteCopy(const fs::path& path, std::string_view contents) {
  RH_TRY(MakeFolders(path.parent_path()));
  // Every copy is made executable, because any file may be a program that a reward runs.
  RH_ASSIGN(const File file, File::Open(path, O_WRONLY | O_CREAT | O_TRUNC, 0700));
  ReportProgress();
  return file.Write(contents);
}

}  // namespace

std::string PinnedPath(const fs::path& copies, const std::string& path) {
  return !copies.empty() && IsFile(Under(copies, path)) ? Under(copies, path).string() : path;
}

// The record is written last, so the copies are complete if it exists.
absl::StatusOr<PinnedFiles> PinnedFiles::Open(const fs::path& job_folder) {
  PinnedFiles pinned(job_folder / "files");
  RH_ASSIGN(const std::string bytes, ReadFile(job_folder / "files.pb", 1 << 30));
  if (pinned.record_.ParseFromString(bytes)) return pinned;
  return absl::DataLossError(job_folder.string() + "/files.pb is damaged");
}

absl::StatusOr<PinnedFiles> PinnedFiles::Pin(const wire::RunRequest& run,
                                             const fs::path& job_folder, const std::string& date) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo,
                          "copying the job's files to " + job_folder.string());
  if (absl::StatusOr<PinnedFiles> earlier = Open(job_folder); earlier.ok()) return earlier;
  PinnedFiles pinned(job_folder / "files");
  wire::RunRequest expanded = run;
  RH_TRY(ExpandDataFiles(*expanded.mutable_job()));
  pinned.record_.set_date(date);
  RH_TRY(StorageFailure(pinned.Copy(std::move(expanded))));
  RH_TRY(StorageFailure(ReplaceFile(job_folder / "files.pb", pinned.record_.SerializeAsString())));
  return pinned;
}

absl::Status PinnedFiles::Copy(wire::RunRequest run) {
  RH_TRY(RemoveTree(copies_));
  RH_TRY(MakeFolders(copies_));
  // Only the owner may read the copies, because a user who may read the run folder is not
  // necessarily allowed to read the job's inputs.
  std::error_code unsupported;
  fs::permissions(copies_, fs::perms::owner_all, unsupported);
  // `rankherd submit` sends files inside the request, but `rankherd run` sends none.
  const bool was_sent = !run.files().empty();
  if (!was_sent) PackCode(run);
  Paths others = DataFiles(run.job());
  if (const auto file = TemplateFile(run.job())) others.push_back(*file);
  for (const auto& [path, contents] : run.files()) {
    RH_TRY(WriteCopy(Under(copies_, path), contents));
    const bool is_listed = std::ranges::any_of(
        run.job().files(), [&](const std::string& listed) { return path.starts_with(listed); });
    if (is_listed || std::ranges::count(others, path) == 0) record_.add_code(path);
  }
  CopyBudget budget = {.secrets = SecretsOfThisProcess(run.job())};
  for (int i = 0; !was_sent && i < run.job().files_size(); ++i)
    RH_TRY(CopyListed(run.job().files(i), budget));
  if (budget.is_exceeded || budget.entries < 0)
    notices_.emplace_back("`files` has over 1 GiB or 20,000 files, and the rest are used in place");
  for (const std::string& path : others) {
    // An unreadable file is skipped here. A later check rejects it and names its job key.
    if (!Exists(Under(copies_, path)) && IsFile(path) && access(path.c_str(), R_OK) == 0)
      RH_TRY(CopyFile(path, Under(copies_, path)));
  }
  for (const std::string& path : TrainFiles(run.job())) record_.add_train(path);
  for (const std::string& path : ValidationFiles(run.job())) record_.add_validation(path);
  return absl::OkStatus();
}

absl::Status PinnedFiles::CopyListed(const fs::path& path, CopyBudget& budget) {
  std::error_code error;
  if (--budget.entries < 0) return absl::OkStatus();
  if (fs::is_directory(path, error)) {
    for (const fs::path& entry : FolderEntries(path)) {
      const std::string name = entry.filename().string();
      if (!name.starts_with('.') && name != "__pycache__" && !RunFolder::HoldsRun(entry))
        RH_TRY(CopyListed(entry, budget));
    }
    return absl::OkStatus();
  }
  if (!IsFile(path) || ValidUtf8(path.string()) != path.string()) return absl::OkStatus();
  if (std::cmp_greater(fs::file_size(path, error), budget.bytes)) {
    budget.is_exceeded = true;
    return absl::OkStatus();
  }
  const absl::StatusOr<std::string> contents = ReadFile(path, budget.bytes);
  // A file that cannot be read or that contains a secret is not copied, and is used in place.
  if (!contents.ok() || SecretIn(*contents, budget.secrets)) return absl::OkStatus();
  budget.bytes -= std::ssize(*contents);
  if (!Exists(Under(copies_, path))) record_.add_code(path);
  return WriteCopy(Under(copies_, path), *contents);
}

absl::Status PinnedFiles::LayOutCode(const fs::path& root) const {
  // A driver that was killed together with its agent may have left an old tree at `root`.
  RH_TRY(RemoveTree(root));
  RH_TRY(MakeFolders(root));
  std::error_code ignored;
  fs::permissions(root, fs::perms::owner_all, ignored);
  std::set<fs::path> folders;
  for (const std::string& path : record_.code()) {
    RH_TRY(MakeFolders(Under(root, path).parent_path()));
    // If a reward has written to a file, its copy was replaced by a symlink, and the file no longer
    // counts as an input.
    if (!fs::is_symlink(Under(copies_, path), ignored)) {
      RH_ASSIGN(const std::string contents, ReadFile(Under(copies_, path), CopyBudget().bytes));
      RH_TRY(WriteCopy(Under(root, path), contents));
    }
    for (fs::path above = path; above.has_relative_path();) {
      above = above.parent_path();
      folders.insert(above);
    }
  }
  // A reward may open any other file on this node by a relative path, so every other entry of the
  // code's folders and of their ancestors gets a symlink.
  for (const fs::path& folder : folders) {
    for (const fs::path& neighbour : FolderEntries(folder))
      fs::create_symlink(neighbour, Under(root, neighbour), ignored);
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
  const auto code = CodeFiles(job);
  if (code.empty() ||
      (job.files().empty() && std::ranges::all_of(std::views::values(code), Exists)))
    return job;
  // This folder's name must match LAYOUT in python/rankherd/_hosts/pinned.py.
  const fs::path root = scratch / ".job-files";
  RH_TRY(StorageFailure(LayOutCode(root)));
  ReplaceCodeFiles(job, [&](const std::string& file) {
    return std::ranges::count(record_.code(), file) > 0 ? Under(root, file).string() : file;
  });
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
