#include "storage/checkpoint.h"

#include <fcntl.h>

#include <algorithm>
#include <functional>
#include <set>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_format.h"
#include "common/rpc/token.h"
#include "common/status.h"
#include "common/text.h"
#include "google/protobuf/json/json.h"
#include "rankherd/progress.h"
#include "re2/re2.h"
#include "storage/checksum.h"

namespace rankherd {
namespace {

constexpr std::string_view kManifest = "manifest.json";
constexpr std::string_view kMainRole = "policy";
constexpr int64_t kMaxManifestBytes = int64_t{1} << 30;

// Returns the first line of a manifest, which holds the CRC32C of `rest`. The line and `rest`
// together form one JSON object.
std::string ChecksumLine(std::string_view rest) {
  return absl::StrFormat("{\"crc32c\": %d,\n", static_cast<uint32_t>(absl::ComputeCrc32c(rest)));
}

absl::Status SyncFolder(const fs::path& folder) {
  RH_ASSIGN(const File entries, File::Open(folder, O_RDONLY | O_DIRECTORY));
  const absl::Status status = entries.Sync();
  // Some network file systems do not support fsync on a directory, and do not need it.
  return absl::IsInvalidArgument(status) || absl::IsUnimplemented(status) ? absl::OkStatus()
                                                                          : status;
}

}  // namespace

absl::StatusOr<stored::Checkpoint> ReadManifest(const fs::path& checkpoint) {
  const std::string path = (checkpoint / kManifest).string();
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + path);
  const absl::StatusOr<std::string> text = ReadFile(path, kMaxManifestBytes);
  if (absl::IsNotFound(text.status())) return absl::DataLossError(path + " is missing");
  RH_TRY(text);
  const std::string_view rest = std::string_view(*text).substr(text->find('\n') + 1);
  google::protobuf::json::ParseOptions options;
  options.ignore_unknown_fields = true;
  stored::Checkpoint manifest;
  if (!text->starts_with(ChecksumLine(rest)) ||
      !google::protobuf::json::JsonStringToMessage(*text, &manifest, options).ok())
    return absl::DataLossError(path + " has another checksum than when it was written");
  if (manifest.format() < 1 || manifest.format() > kCheckpointFormat) {
    return Invalid(checkpoint.string(), " has format ", manifest.format(),
                   ", and this version reads up to ", kCheckpointFormat);
  }
  return manifest;
}

stored::RoleState StateOfRole(const stored::Checkpoint& manifest, const std::string& role) {
  if (manifest.roles().contains(role)) return manifest.roles().at(role);
  stored::RoleState state;
  if (role != kMainRole) return state;
  state.set_weight_version(manifest.weight_version());
  state.set_optimizer_steps(manifest.optimizer_steps());
  *state.mutable_files() = manifest.files();
  return state;
}

void SetStateOfRole(stored::Checkpoint& manifest, const std::string& role,
                    stored::RoleState state) {
  if (role != kMainRole) {
    (*manifest.mutable_roles())[role] = std::move(state);
    return;
  }
  manifest.set_weight_version(state.weight_version());
  manifest.set_optimizer_steps(state.optimizer_steps());
  manifest.mutable_files()->Swap(state.mutable_files());
}

std::string FilePrefixOf(const std::string& role) { return role == kMainRole ? "" : role + "-"; }

std::vector<stored::CheckpointFile> AllFilesOf(const stored::Checkpoint& manifest) {
  std::vector<stored::CheckpointFile> files(manifest.files().begin(), manifest.files().end());
  for (const auto& [role, state] : manifest.roles())
    files.insert(files.end(), state.files().begin(), state.files().end());
  return files;
}

absl::StatusOr<std::vector<int>> CheckpointStore::Steps() const {
  // An unreadable folder is an error, so that it is not mistaken for one without checkpoints.
  const absl::Status readable = File::Open(folder_, O_RDONLY | O_DIRECTORY).status();
  if (!absl::IsNotFound(readable)) RH_TRY(readable);
  std::vector<int> steps;
  for (const fs::path& entry : FolderEntries(folder_)) {
    int step = 0;
    if (RE2::FullMatch(entry.filename().string(), R"(step-([1-9]\d*))", &step))
      steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater());
  return steps;
}

fs::path CheckpointStore::PathOf(int step) const { return folder_ / absl::StrCat("step-", step); }

fs::path CheckpointStore::UniquePath(int step, std::string_view suffix) const {
  return absl::StrCat(PathOf(step).string(), ".", RandomSecret().substr(0, 8), ".", suffix);
}

fs::path CheckpointStore::NewDraft(int step) const { return UniquePath(step, "partial"); }

absl::Status CheckpointStore::Commit(const fs::path& draft,
                                     const stored::Checkpoint& manifest) const {
  const std::string rest = ToJson(manifest).substr(1) + "\n";
  RH_ASSIGN(const File file, File::Open(draft / kManifest, O_WRONLY | O_CREAT | O_EXCL));
  RH_TRY(file.Write(ChecksumLine(rest) + rest));
  RH_TRY(file.Sync());
  RH_TRY(SyncFolder(draft));
  // The checkpoint may already exist if an earlier attempt failed after its rename.
  if (!Exists(PathOf(manifest.step()))) RH_TRY(Rename(draft, PathOf(manifest.step())));
  RH_TRY(SyncFolder(folder_));
  return SyncFolder(folder_.parent_path());
}

absl::StatusOr<std::vector<fs::path>> CheckpointStore::Prune(
    int keep, absl::FunctionRef<bool(int)> keep_forever) const {
  RH_ASSIGN(const std::vector<int> steps, Steps());
  std::vector<fs::path> remains;
  for (size_t i = keep; i < steps.size(); ++i) {
    if (keep_forever(steps[i])) continue;
    const absl::StatusOr<stored::Checkpoint> manifest = ReadManifest(PathOf(steps[i]));
    std::set<fs::path> ours = {kManifest};
    for (const stored::CheckpointFile& file : AllFilesOf(manifest.value_or(stored::Checkpoint()))) {
      // A config or tokenizer file whose checksum has changed was edited by the user, so it is
      // kept.
      if (file.name().ends_with(".safetensors") || VerifyFile(PathOf(steps[i]), file).ok())
        ours.insert(*fs::path(file.name()).begin());
    }
    const auto is_ours = [&](const fs::path& entry) { return ours.contains(entry.filename()); };
    const bool is_all_ours = std::ranges::all_of(FolderEntries(PathOf(steps[i])), is_ours);
    RH_ASSIGN(const fs::path aside, SetAside(steps[i], is_all_ours ? "removed" : "pruned"));
    if (is_all_ours) continue;
    for (const fs::path& entry : FolderEntries(aside)) {
      if (is_ours(entry)) RH_TRY(RemoveTree(entry));
    }
    remains.push_back(aside);
  }
  RH_TRY(RemoveLeftovers());
  return remains;
}

absl::StatusOr<fs::path> CheckpointStore::SetAside(int step, std::string_view why) const {
  fs::path path = UniquePath(step, why);
  RH_TRY(Rename(PathOf(step), path));
  RH_TRY(SyncFolder(folder_));
  return path;
}

absl::Status CheckpointStore::RemoveLeftovers() const {
  absl::Status status;
  for (const fs::path& entry : FolderEntries(folder_)) {
    if (RE2::FullMatch(entry.filename().string(), R"(step-\d+\.\w+\.(partial|removed))"))
      status.Update(RemoveTree(entry));
  }
  return status;
}

}  // namespace rankherd
