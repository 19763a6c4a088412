// Stands in for libnvidia-ml.so.1, with two GPUs of 80 GiB. The files 0 and 1 in the folder
// $SIMULATED_NVML hold the MiB in use on each; a negative number is a GPU that has been lost.
#include <array>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>

namespace {

constexpr int kNotFound = 6;
constexpr int kGpuIsLost = 15;
// A handle points at its index.
constexpr std::array kIndices = {0, 1};

int Write(char* text, unsigned size, const std::string& value) {
  std::snprintf(text, size, "%s", value.c_str());
  return 0;
}

std::string UuidOf(int index) { return "GPU-simulated-" + std::to_string(index); }

}  // namespace

extern "C" {

int nvmlInit_v2() { return 0; }
int nvmlSystemGetDriverVersion(char* text, unsigned size) { return Write(text, size, "580.65.06"); }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = kIndices.size();
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, const int** device) {
  *device = &kIndices.at(index);
  return 0;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, const int** device) {
  for (const int index : kIndices) {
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

// Total, free and used.
int nvmlDeviceGetMemoryInfo(const int* device, std::array<long long, 3>* bytes) {
  const char* folder = std::getenv("SIMULATED_NVML");
  long long used = 0;
  if (folder != nullptr) std::ifstream(folder + ("/" + std::to_string(*device))) >> used;
  if (used < 0) return kGpuIsLost;
  *bytes = {80LL << 30, (80LL << 30) - (used << 20), used << 20};
  return 0;
}

int nvmlDeviceGetUtilizationRates(const int* /*device*/, std::array<unsigned, 2>* percent) {
  *percent = {75, 10};
  return 0;
}
}
