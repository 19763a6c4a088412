// For LD_PRELOAD: makes the first large read of a .safetensors file, and the first fsync of one,
// take SLOW_STORAGE_SECONDS, as a network file system may. SLOW_STORAGE_IN names the only program
// to which that happens.

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <thread>

namespace {

void DelayOnce(int fd, std::atomic<bool>& done) {
  std::error_code ignored;
  const std::filesystem::path file =
      std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd), ignored);
  const char* only = std::getenv("SLOW_STORAGE_IN");
  if (only != nullptr &&
      std::filesystem::read_symlink("/proc/self/exe", ignored).filename() != only)
    return;
  const char* seconds = std::getenv("SLOW_STORAGE_SECONDS");
  if (seconds == nullptr || file.extension() != ".safetensors" || done.exchange(true)) return;
  std::this_thread::sleep_for(std::chrono::seconds(std::stoi(seconds)));
}

template <class Function>
Function* Real(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

extern "C" ssize_t pread(int fd, void* buffer, size_t size, off_t offset) {
  static std::atomic<bool> done = false;
  // The file's header comes first, and is not part of loading the weights.
  if (offset > 8) DelayOnce(fd, done);
  return Real<decltype(pread)>("pread")(fd, buffer, size, offset);
}

extern "C" int fsync(int fd) {
  static std::atomic<bool> done = false;
  DelayOnce(fd, done);
  return Real<decltype(fsync)>("fsync")(fd);
}
