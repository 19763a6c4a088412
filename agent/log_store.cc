#include "agent/log_store.h"

#include <fcntl.h>

#include <algorithm>

#include "common/status.h"
#include "common/text.h"

namespace rankherd {
namespace {

constexpr size_t kTailBytes = 4096;
constexpr int64_t kLogChunkBytes = 256 << 10;

fs::path OlderPart(const fs::path& path) { return path.string() + ".1"; }

}  // namespace

void LogStore::Writer::Append(std::string_view output) {
  tail_ += output.substr(output.size() - std::min(output.size(), kTailBytes));
  tail_.erase(0, tail_.size() - std::min(tail_.size(), kTailBytes));
  while (!output.empty()) {
    if (size_ >= store_->file_bytes_) {
      absl::StatusOr<File> fresh = store_->Rotate(file_.path());
      if (!fresh.ok()) return;
      file_ = *std::move(fresh);
      size_ = 0;
    }
    const std::string_view part = output.substr(0, store_->file_bytes_ - size_);
    if (!file_.Write(part).ok()) return;
    size_ += std::ssize(part);
    output.remove_prefix(part.size());
  }
}

std::string LogStore::Writer::Tail() const {
  // A full tail begins in the middle of a line, which is dropped unless it is the only one.
  const size_t first_end = tail_.size() < kTailBytes ? tail_.npos : tail_.find('\n');
  return ValidUtf8(first_end < tail_.size() - 1 ? tail_.substr(first_end + 1) : tail_);
}

fs::path LogStore::PathOf(const std::string& job, const std::string& gang, int rank) const {
  return folder_ / job / absl::StrCat(gang, "-", rank, ".log");
}

absl::StatusOr<LogStore::Writer> LogStore::Open(const wire::Assignment& process) {
  const fs::path path = PathOf(process.job(), process.gang(), process.rank());
  RH_TRY(MakeFolders(path.parent_path()));
  RH_ASSIGN(File file, File::Open(path, O_WRONLY | O_CREAT | O_APPEND));
  Writer writer(*this, std::move(file));
  RH_ASSIGN(writer.size_, writer.file_.Size());
  return writer;
}

absl::StatusOr<File> LogStore::Rotate(const fs::path& path) {
  const absl::MutexLock lock(mutex_);
  if (Exists(path)) RH_TRY(Rename(path, OlderPart(path)));
  ++rotations_[path];
  return File::Open(path, O_WRONLY | O_CREAT | O_APPEND);
}

wire::LogChunk LogStore::Read(const wire::AgentCommand::ReadLog& request) {
  const fs::path path = PathOf(request.job(), request.gang(), request.rank());
  const absl::MutexLock lock(mutex_);
  const auto rotated = rotations_.find(path);
  const int64_t newer_start = rotated == rotations_.end() ? 0 : rotated->second * file_bytes_;
  const bool in_older = request.offset() < newer_start;
  const int64_t start = in_older ? newer_start - file_bytes_ : newer_start;

  wire::LogChunk chunk;
  chunk.set_offset(std::max(request.offset(), start));
  if (const auto file = File::Open(in_older ? OlderPart(path) : path, O_RDONLY); file.ok()) {
    chunk.set_data(file->ReadAt(chunk.offset() - start, kLogChunkBytes).value_or(""));
  }
  return chunk;
}

}  // namespace rankherd
