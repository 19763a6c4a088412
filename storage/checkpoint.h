// This file lists, commits and removes the checkpoints in a run's checkpoint folder.
//
//   step-20.a1b2.partial ──manifest, rename──▶ step-20 ──rename──▶ step-20.c3d4.removed ──▶ gone
//                                                 └─────rename──▶ step-20.c3d4.damaged, .abandoned
//
// Only a folder named step-N is a checkpoint. It gains and loses that name by atomic renames, so it
// is complete for as long as it has the name. Only the job that owns the run may call the methods
// that change the folder.
#pragma once

#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/file.h"
#include "rankherd/stored/checkpoint.pb.h"

namespace rankherd {

// The version of the checkpoint format. Increase it if an older release would misread a new
// checkpoint. Format 1 differs only in that it has every weight, even a frozen one, and no role but
// the policy.
inline constexpr int kCheckpointFormat = 2;

// Reads and verifies a checkpoint's manifest. Returns DATA_LOSS, with the file's path, if the
// manifest is missing or damaged, and INVALID_ARGUMENT if it has an unknown format.
absl::StatusOr<stored::Checkpoint> ReadManifest(const fs::path& checkpoint);

// A manifest has the policy's state in fields of its own, and that of other roles under `roles`.
// These two functions hide the difference. A role that the manifest lacks has an empty state.
stored::RoleState StateOfRole(const stored::Checkpoint& manifest, const std::string& role);
void SetStateOfRole(stored::Checkpoint& manifest, const std::string& role, stored::RoleState state);
// Returns the text in front of the names of a role's files, such as "critic-".
std::string FilePrefixOf(const std::string& role);
// Returns the files of all roles, and the config and tokenizer files.
std::vector<stored::CheckpointFile> AllFilesOf(const stored::Checkpoint& manifest);

class CheckpointStore {
 public:
  explicit CheckpointStore(fs::path folder) : folder_(std::move(folder)) {}

  // Returns the steps that have a checkpoint, with the newest first.
  absl::StatusOr<std::vector<int>> Steps() const;
  fs::path PathOf(int step) const;

  // Returns a unique path at which to write a checkpoint before Commit(). It does not create the
  // folder.
  fs::path NewDraft(int step) const;
  // Writes `manifest` into `draft`, and atomically renames the folder to step-N. The files that the
  // manifest lists must already be in `draft` and synced to disk. It is safe to retry with a new
  // draft.
  absl::Status Commit(const fs::path& draft, const stored::Checkpoint& manifest) const;

  // Deletes all checkpoints but the newest `keep` and those for which `keep_forever` returns true.
  // If the user has added or edited files in a deleted checkpoint, those files remain in a folder
  // named step-N.*.pruned. Returns the paths of these folders.
  absl::StatusOr<std::vector<fs::path>> Prune(int keep,
                                              absl::FunctionRef<bool(int step)> keep_forever) const;
  // Renames a checkpoint to step-N.*.`why`, so that it no longer counts as a checkpoint, and
  // returns the new path. Its files are not deleted.
  absl::StatusOr<fs::path> SetAside(int step, std::string_view why) const;
  // Deletes uncommitted drafts and half-removed checkpoints. No save may be in progress.
  absl::Status RemoveLeftovers() const;

 private:
  fs::path UniquePath(int step, std::string_view suffix) const;

  fs::path folder_;
};

}  // namespace rankherd
