// The logs of a node's processes, each within a cap, and all within another.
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

// A log is NAME.log, and before it NAME.log.1; each holds half of the cap. Thread-safe.
class LogStore {
 public:
  // For one thread.
  class Writer {
   public:
    // Output that cannot be written is dropped: a full disk must not stop the process.
    void Append(std::string_view output);

    // The last few lines, whatever became of the file.
    std::string Tail() const;

   private:
    friend class LogStore;

    Writer(LogStore& store, File file) : store_(&store), file_(std::move(file)) {}

    LogStore* store_;
    // Locked, which keeps its job's folder from being pruned, also by an agent that shares it.
    File file_;
    int64_t size_ = 0;
    std::string tail_;
  };

  LogStore(fs::path folder, int64_t cap_bytes, int64_t total_bytes)
      : folder_(std::move(folder)), file_bytes_(cap_bytes / 2), total_bytes_(total_bytes) {}

  const fs::path& folder() const { return folder_; }

  absl::StatusOr<Writer> Open(const wire::Assignment& process);

  // Beside the process's log.
  fs::path ScratchFolder(const wire::Assignment& process) const;

  // Removes the logs of jobs that have no writer, the oldest first, until all fit the total. A
  // folder that holds anything but logs is neither counted nor touched.
  void Prune();

  // Offsets count all that was ever written. Empty at the end, and for a process that has no log.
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
