#include "agent/log_store.h"

#include <fcntl.h>

#include <algorithm>
#include <optional>
#include <set>

#include "absl/time/clock.h"
#include "common/status.h"
#include "common/text.h"
#include "re2/re2.h"

namespace rankherd {
namespace {

constexpr size_t kTailBytes = 4096;
constexpr int64_t kLogChunkBytes = 256 << 10;

fs::path OlderPart(const fs::path& path) { return path.string() + ".1"; }

absl::StatusOr<File> OpenLog(const fs::path& path) {
  RH_ASSIGN(File file, File::Open(path, O_WRONLY | O_CREAT | O_APPEND));
  // HasWriter() holds the lock for a moment while logs are pruned, so a few retries are enough.
  for (int attempt = 0; attempt < 10 && !file.TryLock(); ++attempt)
    absl::SleepFor(absl::Milliseconds(1));
  return file;
}

bool HasWriter(const fs::path& folder) {
  return std::ranges::any_of(FolderEntries(folder), [](const fs::path& path) {
    const absl::StatusOr<File> file = File::Open(path, O_WRONLY);
    return file.ok() && !file->TryLock();
  });
}

struct JobLogs {
  auto operator<=>(const JobLogs&) const = default;

  fs::file_time_type written = fs::file_time_type::min();
  fs::path folder;
  int64_t bytes = 0;
};

// Returns the size and age of the logs in `folder`. Returns nullopt if the folder has no log data,
// or if its name or contents show that a LogStore did not create it.
std::optional<JobLogs> MeasureJobLogs(const fs::path& folder) {
  if (!RE2::FullMatch(folder.filename().string(), "[[:alnum:]-]+-[0-9a-f]{6}")) return std::nullopt;
  static constexpr LazyRE2 kOurs = {R"(.+-\d+\.(log|log\.1|scratch))"};
  JobLogs logs = {.folder = folder};
  for (const fs::path& file : FolderEntries(folder)) {
    if (!RE2::FullMatch(file.filename().string(), *kOurs)) return std::nullopt;
    std::error_code error;
    const auto size = static_cast<int64_t>(fs::file_size(file, error));
    if (error) continue;
    logs.bytes += size;
    logs.written = std::max(logs.written, fs::last_write_time(file, error));
  }
  return logs.bytes > 0 ? std::optional(logs) : std::nullopt;
}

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
  RH_ASSIGN(File file, OpenLog(path));
  Writer writer(*this, std::move(file));
  RH_ASSIGN(writer.size_, writer.file_.Size());
  return writer;
}

fs::path LogStore::ScratchFolder(const wire::Assignment& process) const {
  return PathOf(process.job(), process.gang(), process.rank()).replace_extension(".scratch");
}

void LogStore::Prune() {
  std::set<JobLogs> jobs;
  int64_t total = 0;
  for (const fs::path& folder : FolderEntries(folder_)) {
    if (const std::optional<JobLogs> logs = MeasureJobLogs(folder))
      total += jobs.insert(*logs).first->bytes;
  }
  for (const JobLogs& job : jobs) {
    if (total <= total_bytes_) return;
    if (HasWriter(job.folder) || !RemoveTree(job.folder).ok()) continue;
    total -= job.bytes;
    const absl::MutexLock lock(mutex_);
    std::erase_if(rotations_,
                  [&](const auto& entry) { return entry.first.parent_path() == job.folder; });
  }
}

absl::StatusOr<File> LogStore::Rotate(const fs::path& path) {
  const absl::MutexLock lock(mutex_);
  if (Exists(path)) RH_TRY(Rename(path, OlderPart(path)));
  ++rotations_[path];
  return OpenLog(path);
}

wire::LogChunk LogStore::Read(const wire::AgentCommand::ReadLog& request) {
  const fs::path path = PathOf(request.job(), request.gang(), request.rank());
  const absl::MutexLock lock(mutex_);
  const auto rotated = rotations_.find(path);
  const int64_t newer_start = rotated == rotations_.end() ? 0 : rotated->second * file_bytes_;
  int64_t offset = request.offset();
  if (offset < 0) {
    std::error_code error;
    const auto size = static_cast<int64_t>(fs::file_size(path, error));
    offset = std::max<int64_t>(newer_start + (error ? 0 : size) + offset, 0);
  }
  const bool in_older = offset < newer_start;
  const int64_t start = in_older ? newer_start - file_bytes_ : newer_start;

  wire::LogChunk chunk;
  chunk.set_offset(std::max(offset, start));
  if (const auto file = File::Open(in_older ? OlderPart(path) : path, O_RDONLY); file.ok()) {
    chunk.set_data(file->ReadAt(chunk.offset() - start, kLogChunkBytes).value_or(""));
  }
  return chunk;
}

}  // namespace rankherd
