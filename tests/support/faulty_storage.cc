// For LD_PRELOAD: faults in whatever changes a folder named "checkpoints". The test steers them by
// files in the folder STORAGE_FAULTS:
//
//   operations   gets a byte for each write, fsync, rename and removal, of all processes
//   kill_at      each operation from that number on kills its process instead
//   full         while it exists, writes find no space
//   full_lines   the same for metrics.jsonl, half-way through each write
//   held         while it exists, fsync does not return
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

namespace {

template <class Function>
Function* Real(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

std::string Control(const char* name) {
  const char* folder = std::getenv("STORAGE_FAULTS");
  return std::string(folder != nullptr ? folder : "/nowhere") + "/" + name;
}

bool IsSet(const char* name) { return access(Control(name).c_str(), F_OK) == 0; }

std::string PathOf(int fd) {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd), ignored);
}

// Returns whether the path is one that faults apply to.
bool Count(const std::string& path, char kind) {
  if (path.find("/checkpoints") == std::string::npos) return false;
  const int log = open(Control("operations").c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
  Real<decltype(write)>("write")(log, &kind, 1);
  const off_t number = lseek(log, 0, SEEK_CUR);
  close(log);
  off_t fatal = 0;
  std::ifstream(Control("kill_at")) >> fatal;
  if (fatal > 0 && number >= fatal) raise(SIGKILL);
  return true;
}

}  // namespace

extern "C" ssize_t write(int fd, const void* data, size_t size) {
  const std::string path = PathOf(fd);
  const bool lacks_room = path.ends_with("/metrics.jsonl") && IsSet("full_lines");
  if (lacks_room) Real<decltype(write)>("write")(fd, data, size / 2);
  if (lacks_room || (Count(path, 'w') && IsSet("full"))) {
    errno = ENOSPC;
    return -1;
  }
  return Real<decltype(write)>("write")(fd, data, size);
}

extern "C" int fsync(int fd) {
  if (Count(PathOf(fd), 's')) {
    while (IsSet("held")) usleep(10000);
  }
  return Real<decltype(fsync)>("fsync")(fd);
}

extern "C" int rename(const char* from, const char* to) noexcept {
  Count(from, 'r');
  return Real<decltype(rename)>("rename")(from, to);
}

extern "C" int unlinkat(int folder, const char* name, int flags) noexcept {
  Count(PathOf(folder), 'u');
  return Real<decltype(unlinkat)>("unlinkat")(folder, name, flags);
}
