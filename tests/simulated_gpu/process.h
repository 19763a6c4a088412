// The simulation's state for this process: its GPU, its counts, its faults and its errors.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <optional>
#include <string>

#include "tests/simulated_gpu/simulation.h"

namespace rankherd::simulated_gpu {

// Ends the process for something that a real GPU would punish. The message also goes into the file
// `violations`, because a job may recover from the crash.
[[noreturn]] void Violation(const std::string& message);

// Both follow CUDA_VISIBLE_DEVICES, which must list indices.
int VisibleGpus();
int InstalledIndexOf(int device);

// The calling thread's device. As in CUDA, a new thread starts on device 0.
int CurrentDevice();
void SetCurrentDevice(int device);

// Creates the context of the calling thread's device, as most CUDA calls do. A worker owns one GPU,
// so a second context is a violation.
void UseContext(const char* call);
bool HasContext(int device);

// Adds to one of this process's counts, and returns the sum.
int64_t Count(int64_t Counts::* field, int64_t amount = 1);

// The contents of the fault's file, for as long as the fault lasts.
std::optional<std::string> Fault(const char* name);
// Sleeps for as long as it takes to notice that a fault has ended.
void Nap();

// With SIMULATED_GPUS_SKIP_VALUES set, memory in pieces of this size is never touched. That lets a
// host measure the memory and launches of a model that it could not hold.
bool SkipsValuesOf(size_t bytes);

// A kernel that fails breaks the context for good, and later calls return its error.
void BreakContext(const std::string& reason);
cudaError_t ContextError();

}  // namespace rankherd::simulated_gpu
