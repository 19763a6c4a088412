// A run's folder of checkpoints: what is in it, and how one gets into it and out of it.
//
//   step-20.a1b2.partial ──manifest, rename──▶ step-20 ──rename──▶ step-20.c3d4.removed ──▶ gone
//                                                 └─────rename──▶ step-20.c3d4.damaged, .abandoned
//
// Only a folder named step-N is a checkpoint, and it is whole from its first moment to its last.
// Whatever changes the folder is for the run's owner alone.
#pragma once

#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/file.h"
#include "rankherd/stored/checkpoint.pb.h"

namespace rankherd {

// Raised when an older release would misread a checkpoint.
inline constexpr int kCheckpointFormat = 1;

// DATA_LOSS, with the file's path, if it is damaged. INVALID_ARGUMENT if it is of a later format.
absl::StatusOr<stored::Checkpoint> ReadManifest(const fs::path& checkpoint);

class CheckpointShelf {
 public:
  explicit CheckpointShelf(fs::path folder) : folder_(std::move(folder)) {}

  // The newest first.
  absl::StatusOr<std::vector<int>> Steps() const;
  fs::path PathOf(int step) const;

  // A name that nobody else has, for a folder that is not yet there.
  fs::path NewDraft(int step) const;
  // The manifest's files are in `draft`, and on the disk.
  absl::Status Commit(const fs::path& draft, const stored::Checkpoint& manifest) const;

  // Leaves the newest `keep`, and those that are `kept_for_good`. Of a checkpoint that also holds
  // files of the user's, those remain in a folder step-N.*.pruned. Returns such folders.
  absl::StatusOr<std::vector<fs::path>> Prune(
      int keep, absl::FunctionRef<bool(int step)> kept_for_good) const;
  // It is then no checkpoint any more, and is left to the user. Returns its new path.
  absl::StatusOr<fs::path> SetAside(int step, std::string_view why) const;
  // Drafts, and what was being removed. No save may be under way.
  absl::Status RemoveLeftovers() const;

 private:
  fs::path UniquePath(int step, std::string_view suffix) const;

  fs::path folder_;
};

}  // namespace rankherd
