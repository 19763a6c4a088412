// SnapshotStore keeps shards of the jobs' snapshots in the agent's memory, where they outlive the
// workers that wrote them.
//
// Each shard is an in-memory file without a name, so the kernel frees it if the agent dies. A job's
// files are reused from one snapshot to the next. A file is never reused while it belongs to a
// snapshot that the job could go back to, or while some process holds a lock on it, as a
// checkpoint's writer does.
#pragma once

#include <list>
#include <map>
#include <optional>
#include <string>

#include "absl/synchronization/mutex.h"
#include "common/file.h"
#include "rankherd/wire/agent.pb.h"

namespace rankherd {

// This class is thread-safe. proto/rankherd/wire/agent.proto describes the requests.
class SnapshotStore {
 public:
  // Shards are accepted only for a job that has been admitted and not yet forgotten.
  void Admit(const std::string& job);
  // This frees the job's memory in the background, because that may take seconds.
  void Forget(const std::string& job);

  absl::StatusOr<wire::ShardBuffer> Begin(const wire::BeginShard& request);
  absl::Status Write(const wire::ShardBytes& request);
  absl::Status Seal(const wire::SealedShard& shard);
  wire::ShardList List(const std::string& job);
  absl::StatusOr<wire::ShardBytes> Read(const wire::ShardBytes& request);
  void Keep(const wire::KeepSnapshots& request);

 private:
  struct Buffer {
    File file;
    uint64_t inode;
    int64_t bytes;
    // The snapshot that was last begun in this buffer.
    int64_t snapshot = 0;
    // This is unset while the buffer is being filled, and once its snapshot has been given up.
    std::optional<wire::SealedShard> sealed = {};
  };
  struct JobBuffers {
    std::list<Buffer> buffers;
    // The lowest number that the current driver gives to a snapshot.
    int64_t first_snapshot = 0;
  };

  static void FreeInBackground(std::list<Buffer> buffers);
  // Returns the buffer, unless it has been reused for another snapshot or does not have the range.
  absl::StatusOr<Buffer*> Find(const wire::ShardBuffer& wanted, int64_t offset, int64_t size)
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  std::map<std::string, JobBuffers> jobs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
