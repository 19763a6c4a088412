#include "agent/snapshot_store.h"

#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <thread>

#include "absl/algorithm/container.h"
#include "common/os/memory_limit.h"
#include "common/rpc/agent_client.h"
#include "common/status.h"

namespace rankherd {
namespace {

// A buffer is freed once this many snapshots have done without it.
constexpr int64_t kMostIdleSnapshots = 4;

bool IsUnlocked(const File& file) { return file.TryLock() && flock(file.fd(), LOCK_UN) == 0; }

absl::Status Superseded() { return absl::AbortedError("that snapshot has been given up"); }

}  // namespace

void SnapshotStore::Admit(const std::string& job) {
  const absl::MutexLock lock(mutex_);
  jobs_.try_emplace(job);
}

void SnapshotStore::Forget(const std::string& job) {
  const absl::MutexLock lock(mutex_);
  if (const auto found = jobs_.extract(job)) FreeInBackground(std::move(found.mapped().buffers));
}

void SnapshotStore::FreeInBackground(std::list<Buffer> buffers) {
  if (!buffers.empty()) std::thread([buffers = std::move(buffers)] {}).detach();
}

absl::StatusOr<wire::ShardBuffer> SnapshotStore::Begin(const wire::BeginShard& request) {
  const absl::MutexLock lock(mutex_);
  const auto found = jobs_.find(request.job());
  if (found == jobs_.end() || request.snapshot() < found->second.first_snapshot)
    return Superseded();
  auto& [buffers, first_snapshot] = found->second;
  auto chosen = buffers.end();
  std::list<Buffer> surplus;
  for (auto next = buffers.begin(); next != buffers.end();) {
    const auto buffer = next++;
    if (buffer->snapshot == request.snapshot() ||
        absl::c_contains(request.kept(), buffer->snapshot) || !IsUnlocked(buffer->file))
      continue;
    const bool fits = buffer->bytes == request.bytes();
    const bool is_of_earlier_layout = !fits && buffer->snapshot < first_snapshot;
    if (is_of_earlier_layout ||
        request.snapshot() - std::max(buffer->snapshot, first_snapshot) > kMostIdleSnapshots) {
      surplus.splice(surplus.end(), buffers, buffer);
    } else if (fits && (chosen == buffers.end() || buffer->snapshot > chosen->snapshot)) {
      chosen = buffer;
    }
  }
  FreeInBackground(std::move(surplus));
  if (chosen == buffers.end()) {
    RH_ASSIGN(File file, File::InMemory("rankherd-snapshot", request.bytes()));
    RH_ASSIGN(const uint64_t inode, file.Inode());
    chosen = buffers.insert(buffers.end(), {std::move(file), inode, request.bytes()});
  }
  chosen->snapshot = request.snapshot();
  chosen->sealed.reset();
  wire::ShardBuffer buffer;
  buffer.set_job(request.job());
  buffer.set_snapshot(request.snapshot());
  buffer.set_inode(chosen->inode);
  buffer.set_path(absl::StrCat("/proc/", getpid(), "/fd/", chosen->file.fd()));
  return buffer;
}

absl::StatusOr<SnapshotStore::Buffer*> SnapshotStore::Find(const wire::ShardBuffer& wanted,
                                                           int64_t offset, int64_t size) {
  const auto job = jobs_.find(wanted.job());
  if (job == jobs_.end()) return Superseded();
  const auto found = std::ranges::find(job->second.buffers, wanted.inode(), &Buffer::inode);
  if (found == job->second.buffers.end() || found->snapshot != wanted.snapshot() ||
      (!found->sealed && found->snapshot < job->second.first_snapshot))
    return Superseded();
  if (offset < 0 || size < 0 || size > AgentClient::kMaxChunkBytes || offset > found->bytes - size)
    return absl::OutOfRangeError("the range is too long, or lies outside the shard");
  return &*found;
}

absl::Status SnapshotStore::Write(const wire::ShardBytes& request) {
  const absl::ReaderMutexLock lock(mutex_);
  RH_ASSIGN(const Buffer* buffer,
            Find(request.buffer(), request.offset(), std::ssize(request.data())));
  return buffer->sealed ? Superseded() : buffer->file.WriteAt(request.offset(), request.data());
}

absl::Status SnapshotStore::Seal(const wire::SealedShard& shard) {
  const absl::MutexLock lock(mutex_);
  RH_ASSIGN(Buffer * buffer, Find(shard.buffer(), 0, 0));
  buffer->sealed = shard;
  return absl::OkStatus();
}

wire::ShardList SnapshotStore::List(const std::string& job) {
  wire::ShardList list;
  list.set_available_bytes(HostMemoryAvailable());
  const absl::ReaderMutexLock lock(mutex_);
  const auto found = jobs_.find(job);
  if (found == jobs_.end()) return list;
  std::set<int64_t> described;
  for (const Buffer& buffer : found->second.buffers) {
    list.set_held_bytes(list.held_bytes() + buffer.bytes);
    if (!buffer.sealed) continue;
    wire::SealedShard& shard = *list.add_shards() = *buffer.sealed;
    if (!described.insert(buffer.snapshot).second) shard.clear_step();
  }
  return list;
}

absl::StatusOr<wire::ShardBytes> SnapshotStore::Read(const wire::ShardBytes& request) {
  const absl::ReaderMutexLock lock(mutex_);
  RH_ASSIGN(const Buffer* buffer, Find(request.buffer(), request.offset(), request.size()));
  wire::ShardBytes reply;
  RH_ASSIGN(*reply.mutable_data(), buffer->file.ReadAt(request.offset(), request.size()));
  return reply;
}

void SnapshotStore::Keep(const wire::KeepSnapshots& request) {
  const absl::MutexLock lock(mutex_);
  const auto found = jobs_.find(request.job());
  if (found == jobs_.end() || request.next() < found->second.first_snapshot) return;
  auto& [buffers, first_snapshot] = found->second;
  first_snapshot = request.next();
  for (Buffer& buffer : buffers) {
    if (!absl::c_contains(request.kept(), buffer.snapshot)) buffer.sealed.reset();
  }
  if (request.kept().empty()) FreeInBackground(std::exchange(buffers, {}));
}

}  // namespace rankherd
