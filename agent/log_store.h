// This file stores the logs of a node's processes, and limits both the size of each log and their
// total size.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/file.h"
#include "rankherd/wire/control.pb.h"

namespace rankherd {

// LogStore rotates each log between two files: NAME.log has the newest output, and NAME.log.1 has
// the output before it. Each file holds up to half of `cap_bytes`. The class is thread-safe.
class LogStore {
 public:
  // Writer appends to one process's log. It is not thread-safe.
  class Writer {
   public:
    // Drops any output that cannot be written, because a full disk must not stop the process.
    void Append(std::string_view output);

    // Returns the last few lines of output. They are kept in memory, so they are available even if
    // writing the file failed.
    std::string Tail() const;

   private:
    friend class LogStore;

    Writer(LogStore& store, File file) : store_(&store), file_(std::move(file)) {}

    LogStore* store_;
    // The open log file. Its file lock keeps Prune() from removing the job's logs, even when
    // another agent that shares the log folder does the pruning.
    File file_;
    int64_t size_ = 0;
    std::string tail_;
  };

  LogStore(fs::path folder, int64_t cap_bytes, int64_t total_bytes)
      : folder_(std::move(folder)), file_bytes_(cap_bytes / 2), total_bytes_(total_bytes) {}

  const fs::path& folder() const { return folder_; }

  absl::StatusOr<Writer> Open(const wire::Assignment& process);

  // Returns the path of the process's scratch folder, which is next to its log.
  fs::path ScratchFolder(const wire::Assignment& process) const;

  // Deletes the logs of whole jobs, oldest first, until the remaining logs fit in `total_bytes`. It
  // skips jobs that still have a Writer. A folder with any file that is not a log is neither
  // counted nor deleted.
  void Prune();

  // Returns a chunk of a log. Offsets count every byte ever written, including bytes lost to
  // rotation, and a negative offset counts back from the end. The chunk is empty at the end of the
  // log, and if the process has no log.
  wire::LogChunk Read(const wire::AgentCommand::ReadLog& request);

 private:
  fs::path PathOf(const std::string& job, const std::string& gang, int rank) const;
  absl::StatusOr<File> Rotate(const fs::path& path);

  const fs::path folder_;
  const int64_t file_bytes_;
  const int64_t total_bytes_;
  absl::Mutex mutex_;
  std::map<fs::path, int64_t> rotations_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
