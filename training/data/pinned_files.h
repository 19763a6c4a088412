// Keeps a job's data, code and template as they were when it started.
//
// The job's first driver copies them into the job's own folder within the run folder, each under
// its absolute path. Every driver and every reward process of the job then reads those copies, so
// the originals may be edited, moved or deleted. python/rankherd/_hosts/pinned_imports.py adds the
// modules that a reward turns out to import.

#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/file.h"
#include "rankherd/stored/run.pb.h"
#include "rankherd/wire/run_request.pb.h"

namespace rankherd {

// Returns the copy of that file under `copies`, or the path itself if there is none.
std::string PinnedPath(const fs::path& copies, const std::string& path);

class PinnedFiles {
 public:
  // Makes the copies in `job_folder`, unless an earlier driver has. What `run` has brought along
  // takes the place of what this node has. `date` is kept with them.
  static absl::StatusOr<PinnedFiles> Pin(const wire::RunRequest& run, const fs::path& job_folder,
                                         const std::string& date);

  const fs::path& copies() const { return copies_; }
  const std::vector<std::string>& notices() const { return notices_; }
  const std::string& date() const { return record_.date(); }

  // Returns the job with the data files that its patterns and folders stood for. A reward keeps its
  // path, so that `__file__` is the user's own, if this node has a file there and the job has no
  // `files`. Otherwise the code and the files are laid out under `scratch`.
  absl::StatusOr<v1::JobSpec> Resolve(v1::JobSpec job, const fs::path& scratch) const;

  // Returns where a driver reads a path that is written as in the job file.
  fs::path Locate(const wire::RunRequest& run, const fs::path& written) const;

 private:
  // What may still be copied of the `files` of a job that has brought none along.
  struct Allowance {
    int64_t bytes = int64_t{1} << 30;
    int entries = 20000;
    bool is_exceeded = false;
    std::map<std::string, std::string> secrets = {};
  };

  explicit PinnedFiles(fs::path copies) : copies_(std::move(copies)) {}

  absl::Status Copy(wire::RunRequest run);
  absl::Status CopyListed(const fs::path& path, Allowance& allowance);
  absl::Status LayOutCode(const fs::path& root) const;

  fs::path copies_;
  stored::PinnedFiles record_;
  std::vector<std::string> notices_;
};

}  // namespace rankherd
