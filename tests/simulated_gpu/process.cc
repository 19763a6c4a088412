#include "tests/simulated_gpu/process.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <numeric>
#include <vector>

namespace rankherd::simulated_gpu {
namespace {

thread_local int current_device = 0;
std::atomic<int> context_device = -1;
std::atomic<cudaError_t> context_error = cudaSuccess;

std::vector<int> VisibleIndices() {
  std::vector<int> indices;
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) {
    indices.resize(InstalledGpus());
    std::iota(indices.begin(), indices.end(), 0);
    return indices;
  }
  for (char* end = nullptr;; list = *end == ',' ? end + 1 : end) {
    const auto index = static_cast<int>(std::strtol(list, &end, 10));
    if (end == list || index < 0 || index >= InstalledGpus()) return indices;
    indices.push_back(index);
  }
}

Counts* MapCounts() {
  const int file = open(CountsPath().c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
  if (ftruncate(file, sizeof(Counts)) != 0) Violation("cannot write " + CountsPath());
  void* counts = mmap(nullptr, sizeof(Counts), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  return static_cast<Counts*>(counts);
}

}  // namespace

void Violation(const std::string& message) {
  const int file =
      open(PathOf("violations").c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
  for (const int output : {file, STDERR_FILENO}) {
    dprintf(output, "simulated GPU: %s (in %s, pid %d)\n", message.c_str(),
            program_invocation_short_name, getpid());
  }
  std::abort();
}

int VisibleGpus() { return static_cast<int>(VisibleIndices().size()); }
int InstalledIndexOf(int device) { return VisibleIndices().at(device); }

int CurrentDevice() { return current_device; }
void SetCurrentDevice(int device) { current_device = device; }

void UseContext(const char* call) {
  int owned = -1;
  if (context_device.compare_exchange_strong(owned, current_device) || owned == current_device)
    return;
  Violation(std::string("a call on the wrong device: ") + call + " would make a context on GPU " +
            std::to_string(current_device) + ", and this process works on GPU " +
            std::to_string(owned));
}

bool HasContext(int device) { return context_device == device; }

int64_t Count(int64_t Counts::* field, int64_t amount) {
  static Counts* const counts = MapCounts();
  return std::atomic_ref(counts->*field) += amount;
}

std::optional<std::string> Fault(const char* name) {
  for (const std::string& path : {PathOf(name), OwnFaultPath(name)}) {
    const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (file < 0) continue;
    std::array<char, 16> contents = {};
    const ssize_t size = read(file, contents.data(), contents.size());
    close(file);
    return std::string(contents.data(), std::max<ssize_t>(size, 0));
  }
  return std::nullopt;
}

void Nap() { usleep(5000); }

bool SkipsValuesOf(size_t bytes) {
  static const bool skips = std::getenv("SIMULATED_GPUS_SKIP_VALUES") != nullptr;
  return skips && bytes > size_t{256} << 10;
}

void BreakContext(const std::string& reason) {
  if (context_error.exchange(cudaErrorAssert) == cudaSuccess)
    dprintf(STDERR_FILENO, "simulated GPU: a kernel has failed: %s\n", reason.c_str());
}

cudaError_t ContextError() { return context_error; }

}  // namespace rankherd::simulated_gpu
