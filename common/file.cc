#include "common/file.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "common/rpc/token.h"
#include "common/status.h"
#include "rankherd/progress.h"

namespace rankherd {
namespace {

absl::Status PathFailure(int error, std::string_view verb, const fs::path& path) {
  if (error == 0) return absl::OkStatus();
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", verb, " ", path.string()));
}

}  // namespace

Descriptor::~Descriptor() {
  if (fd_ >= 0) close(fd_);
}

absl::StatusOr<File> File::Open(const fs::path& path, int flags, mode_t mode) {
  const int fd = open(path.c_str(), flags | O_CLOEXEC, mode);
  if (fd < 0) return PathFailure(errno, "open", path);
  return File(path, fd);
}

absl::Status File::Failure(std::string_view verb) const { return PathFailure(errno, verb, path_); }

absl::StatusOr<File> File::InMemory(const std::string& name, int64_t size) {
  File file(name, memfd_create(name.c_str(), MFD_CLOEXEC));
  if (file.fd() < 0 || ftruncate(file.fd(), size) != 0) return file.Failure("create");
  return file;
}

absl::StatusOr<uint64_t> File::Inode() const {
  struct stat facts = {};
  if (fstat(fd(), &facts) != 0) return Failure("examine");
  return facts.st_ino;
}

absl::StatusOr<int64_t> File::Size() const {
  struct stat info = {};
  if (fstat(fd(), &info) != 0) return Failure("examine");
  return info.st_size;
}

absl::StatusOr<int64_t> File::ReadAt(int64_t offset, void* buffer, int64_t size) const {
  int64_t done = 0;
  while (done < size) {
    const ssize_t count = TEMP_FAILURE_RETRY(
        pread(fd(), static_cast<char*>(buffer) + done, size - done, offset + done));
    if (count < 0) return Failure("read");
    if (count == 0) break;
    done += count;
  }
  return done;
}

absl::StatusOr<std::string> File::ReadAt(int64_t offset, int64_t max_size) const {
  std::string data(max_size, '\0');
  RH_ASSIGN(const int64_t size, ReadAt(offset, data.data(), max_size));
  data.resize(size);
  return data;
}

absl::Status File::Write(std::string_view data) const {
  while (!data.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(write(fd(), data.data(), data.size()));
    if (count < 0) return Failure("write");
    data.remove_prefix(count);
  }
  return absl::OkStatus();
}

absl::Status File::WriteAt(int64_t offset, std::string_view data) const {
  while (!data.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(pwrite(fd(), data.data(), data.size(), offset));
    if (count < 0) return Failure("write");
    data.remove_prefix(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::Status File::Sync() const { return fsync(fd()) == 0 ? absl::OkStatus() : Failure("write"); }

bool File::TryLock() const {
  // Some shared file systems do not support locks. Only EWOULDBLOCK shows that someone holds the
  // lock.
  return flock(fd(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

absl::StatusOr<std::string> ReadFile(const fs::path& path, int64_t max_size) {
  RH_ASSIGN(const File file, File::Open(path, O_RDONLY));
  std::string contents;
  std::array<char, 65536> buffer{};
  while (std::ssize(contents) <= max_size) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(file.fd(), buffer.data(), buffer.size()));
    if (count < 0) return PathFailure(errno, "read", path);
    if (count == 0) return contents;
    contents.append(buffer.data(), count);
  }
  return Invalid(path.string(), " is larger than the limit of ", max_size, " bytes");
}

absl::Status ReplaceFile(const fs::path& path, std::string_view contents) {
  const fs::path partial =
      absl::StrCat(path.string(), ".", RandomSecret().substr(0, 8), ".partial");
  RH_ASSIGN(const File file, File::Open(partial, O_WRONLY | O_CREAT | O_EXCL));
  absl::Status status = file.Write(contents);
  if (status.ok()) status = file.Sync();
  if (status.ok()) status = Rename(partial, path);
  if (!status.ok()) unlink(partial.c_str());
  return status;
}

absl::Status AppendWhole(const fs::path& path, std::string_view contents) {
  RH_ASSIGN(const File file, File::Open(path, O_WRONLY | O_CREAT | O_APPEND));
  return AppendWhole(file, contents);
}

absl::Status AppendWhole(const File& file, std::string_view contents) {
  RH_ASSIGN(const int64_t size, file.Size());
  absl::Status written = file.Write(contents);
  if (!written.ok()) std::ignore = ftruncate(file.fd(), size);
  return written;
}

absl::Status CopyFile(const fs::path& from, const fs::path& to) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "copying " + from.string());
  RH_ASSIGN(const File source, File::Open(from, O_RDONLY));
  RH_TRY(MakeFolders(to.parent_path()));
  RH_ASSIGN(const File target, File::Open(to, O_WRONLY | O_CREAT | O_TRUNC));
  // Try a reflink first. If the file system supports it, the copy takes no time and no disk space.
  if (ioctl(target.fd(), FICLONE, source.fd()) == 0) return target.Sync();
  for (int64_t offset = 0;; ReportProgress()) {
    RH_ASSIGN(const std::string part, source.ReadAt(offset, 1 << 20));
    if (part.empty()) return target.Sync();
    RH_TRY(target.Write(part));
    offset += std::ssize(part);
  }
}

fs::path UnusedPath(const fs::path& path) {
  fs::path unused = path;
  for (int count = 2; Exists(unused); ++count) unused = absl::StrCat(path.string(), "-", count);
  return unused;
}

absl::Status MakeFolders(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  return PathFailure(error.value(), "create", path);
}

absl::StatusOr<fs::path> MakeScratchFolder(std::string_view purpose) {
  std::string folder = fs::temp_directory_path() / absl::StrCat("rankherd-", purpose, "-XXXXXX");
  if (mkdtemp(folder.data()) == nullptr) return PathFailure(errno, "create", folder);
  return folder;
}

absl::Status Rename(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  return PathFailure(error.value(), "replace", to);
}

absl::Status RemoveTree(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  return PathFailure(error.value(), "remove", path);
}

std::vector<fs::path> FolderEntries(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error))
    entries.push_back(entry->path());
  std::ranges::sort(entries);
  return entries;
}

bool Exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

}  // namespace rankherd
