// This file wraps POSIX file operations, and returns errors that name the path.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace rankherd {

namespace fs = std::filesystem;

// A Descriptor owns a file descriptor, and closes it when it is destroyed.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }

 private:
  int fd_;
};

class File {
 public:
  // `flags` and `mode` are those of open(2). The file is closed on exec.
  static absl::StatusOr<File> Open(const fs::path& path, int flags, mode_t mode = 0666);

  // Creates a file of `size` zeros that exists only in memory, and only while it is open.
  static absl::StatusOr<File> InMemory(const std::string& name, int64_t size);

  absl::StatusOr<int64_t> Size() const;
  absl::StatusOr<uint64_t> Inode() const;
  // Reads `size` bytes, or fewer if the file ends first, and returns the number of bytes read.
  absl::StatusOr<int64_t> ReadAt(int64_t offset, void* buffer, int64_t size) const;
  absl::StatusOr<std::string> ReadAt(int64_t offset, int64_t max_size) const;
  absl::Status Write(std::string_view data) const;
  absl::Status WriteAt(int64_t offset, std::string_view data) const;
  absl::Status Sync() const;
  // Tries to take an exclusive flock, which lasts until the file is closed. It returns false if
  // someone else holds the lock.
  bool TryLock() const;

  int fd() const { return descriptor_.get(); }
  const fs::path& path() const { return path_; }

 private:
  File(fs::path path, int fd) : path_(std::move(path)), descriptor_(fd) {}
  absl::Status Failure(std::string_view verb) const;

  fs::path path_;
  Descriptor descriptor_;
};

// Returns the file's contents, or INVALID_ARGUMENT if there are more than `max_size` bytes. It
// reads until end of file, so `path` may be a pipe.
absl::StatusOr<std::string> ReadFile(const fs::path& path, int64_t max_size);

// Replaces the file atomically, so that a reader sees either the old contents or the new.
absl::Status ReplaceFile(const fs::path& path, std::string_view contents);

// Appends `contents` to the file. If the write fails, as on a full disk, the file is truncated to
// its earlier size.
absl::Status AppendWhole(const fs::path& path, std::string_view contents);
absl::Status AppendWhole(const File& file, std::string_view contents);
// Copies a file, and creates any missing folders above `to`. It reports progress while it copies,
// so that a long copy is not taken for a hang.
absl::Status CopyFile(const fs::path& from, const fs::path& to);
// Returns `path` if nothing is there, and otherwise the first free one of PATH-2, PATH-3 and so on.
fs::path UnusedPath(const fs::path& path);
absl::Status MakeFolders(const fs::path& path);
// Creates a new folder in the system's temporary folder, with `purpose` in its name.
absl::StatusOr<fs::path> MakeScratchFolder(std::string_view purpose);
absl::Status Rename(const fs::path& from, const fs::path& to);
absl::Status RemoveTree(const fs::path& path);

// Returns the folder's entries in sorted order, or an empty list if the folder cannot be read.
std::vector<fs::path> FolderEntries(const fs::path& folder);

// Returns whether `path` exists. It also returns false if the path cannot be examined.
bool Exists(const fs::path& path);

}  // namespace rankherd
