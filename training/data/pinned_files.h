// PinnedFiles keeps a job's data, code and chat template as they were when the job started. To
// "pin" a file is to take this snapshot of it.
//
// The job's first driver copies the files into the job's own folder within the run folder, each
// under its absolute path. Every driver and every reward process of the job then reads those
// copies, so the originals may be edited, moved or deleted.
// python/rankherd/_hosts/pinned_imports.py adds the modules that a reward imports.

#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/file.h"
#include "rankherd/stored/run.pb.h"
#include "rankherd/wire/run_request.pb.h"

namespace rankherd {

// Returns the path of the file's copy under `copies`, or `path` itself if there is no copy.
std::string PinnedPath(const fs::path& copies, const std::string& path);

class PinnedFiles {
 public:
  // Copies the job's files into `job_folder`, unless an earlier driver of the job has done so.
  // Files that were sent inside `run` take precedence over the files on this node. `date` is stored
  // with the copies.
  static absl::StatusOr<PinnedFiles> Pin(const wire::RunRequest& run, const fs::path& job_folder,
                                         const std::string& date);

  // Opens the copies that a driver has made in `job_folder`.
  static absl::StatusOr<PinnedFiles> Open(const fs::path& job_folder);

  const fs::path& copies() const { return copies_; }
  const std::vector<std::string>& notices() const { return notices_; }
  const std::string& date() const { return record_.date(); }

  // Returns `job` with its data globs and folders replaced by the files that they matched when the
  // job started. If the job lists no `files` and this node has every Python file, those keep
  // their paths, so that `__file__` is the user's own. Otherwise the copied code and files are laid
  // out under `scratch`, and the Python files' paths point there.
  absl::StatusOr<v1::JobSpec> Resolve(v1::JobSpec job, const fs::path& scratch) const;

  // Returns the path from which a driver should read `written`, which is a path as the job file
  // spells it.
  fs::path Locate(const wire::RunRequest& run, const fs::path& written) const;

 private:
  // The remaining limits on copying the job's `files` from this node's disk. They apply only if the
  // request did not carry the files itself.
  struct CopyBudget {
    int64_t bytes = int64_t{1} << 30;
    int entries = 20000;
    bool is_exceeded = false;
    std::map<std::string, std::string> secrets = {};
  };

  explicit PinnedFiles(fs::path copies) : copies_(std::move(copies)) {}

  absl::Status Copy(wire::RunRequest run);
  absl::Status CopyListed(const fs::path& path, CopyBudget& budget);
  absl::Status LayOutCode(const fs::path& root) const;

  fs::path copies_;
  stored::PinnedFiles record_;
  std::vector<std::string> notices_;
};

}  // namespace rankherd
