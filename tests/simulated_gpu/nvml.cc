// Stands in for libnvidia-ml.so.1. Two optional files in the simulation's folder describe GPU N.
// gpuN.used holds the MiB in use, or a negative number if the GPU has been lost. gpuN.cpus lists
// the CPUs of its NUMA node, separated by spaces.
#include <algorithm>
#include <array>
#include <cstdio>
#include <fstream>
#include <numeric>
#include <string>

#include "tests/simulated_gpu/simulation.h"

namespace rankherd::simulated_gpu {
namespace {

constexpr int kNotSupported = 3;
constexpr int kNotFound = 6;
constexpr int kGpuIsLost = 15;

// A handle points at its GPU's index.
const int* HandleOf(int index) {
  static const auto indices = [] {
    std::array<int, 64> all = {};
    std::iota(all.begin(), all.end(), 0);
    return all;
  }();
  return &indices.at(index);
}

int Write(char* text, unsigned size, const std::string& value) {
  std::snprintf(text, size, "%s", value.c_str());
  return 0;
}

std::string UuidOf(int index) { return "GPU-simulated-" + std::to_string(index); }

std::ifstream FileOf(const int* device, const char* suffix) {
  return std::ifstream(PathOf("gpu" + std::to_string(*device) + suffix));
}

}  // namespace

extern "C" {

int nvmlInit_v2() { return 0; }
int nvmlInit() { return 0; }
int nvmlSystemGetDriverVersion(char* text, unsigned size) { return Write(text, size, "580.65.06"); }

int nvmlDeviceGetCount_v2(int* count) {
  *count = InstalledGpus();
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(int index, const int** device) {
  *device = HandleOf(index);
  return 0;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, const int** device) {
  for (int index = 0; index < InstalledGpus(); ++index) {
    if (uuid == UuidOf(index)) return nvmlDeviceGetHandleByIndex_v2(index, device);
  }
  return kNotFound;
}

int nvmlDeviceGetUUID(const int* device, char* text, unsigned size) {
  return Write(text, size, UuidOf(*device));
}

int nvmlDeviceGetName(const int* device, char* text, unsigned size) {
  return Write(text, size, "Simulated GPU " + std::to_string(*device));
}

// The three numbers are the total, the free and the used memory.
int nvmlDeviceGetMemoryInfo(const int* device, std::array<int64_t, 3>* bytes) {
  int64_t used = 0;
  FileOf(device, ".used") >> used;
  if (used < 0) return kGpuIsLost;
  *bytes = {kMemoryBytes, kMemoryBytes - (used << 20), used << 20};
  return 0;
}

int nvmlDeviceGetUtilizationRates(const int* /*device*/, std::array<unsigned, 2>* percent) {
  *percent = {75, 10};
  return 0;
}

int nvmlDeviceGetCpuAffinity(const int* device, unsigned words, uint64_t* mask) {
  std::ifstream cpus = FileOf(device, ".cpus");
  if (!cpus) return kNotSupported;
  std::fill_n(mask, words, 0);
  for (unsigned cpu = 0; cpus >> cpu && cpu / 64 < words;) mask[cpu / 64] |= 1UL << cpu % 64;
  return 0;
}

// LibTorch asks these when it reports that the GPU is full.
int nvmlDeviceGetHandleByPciBusId_v2(const char* /*bus*/, const int** device) {
  return nvmlDeviceGetHandleByIndex_v2(0, device);
}
int nvmlDeviceGetComputeRunningProcesses(const int* /*device*/, unsigned* count) {
  *count = 0;
  return 0;
}
int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = 13000;
  return 0;
}

// LibTorch refuses an NVML that lacks these.
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupported; }
}

}  // namespace rankherd::simulated_gpu
