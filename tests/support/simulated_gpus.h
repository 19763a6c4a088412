// How a C++ test reads and disturbs the simulated GPUs that it runs on.
#pragma once

#include <string>

#include "common/file.h"
#include "runtime/exception.h"
#include "tests/simulated_gpu/simulation.h"

namespace rankherd {

inline bool GpusAreSimulated() { return simulated_gpu::InstalledGpus() > 0; }

// The process must have used its GPU.
inline simulated_gpu::Counts GpuCounts(pid_t process = getpid()) {
  simulated_gpu::Counts counts = {};
  ValueOrThrow(ReadFile(simulated_gpu::CountsPath(process), sizeof counts))
      .copy(reinterpret_cast<char*>(&counts), sizeof counts);
  return counts;
}

// These start and end one of simulation.h's faults in this process.
inline void BeginGpuFault(const char* fault, std::string_view contents = "") {
  ThrowIfError(ReplaceFile(simulated_gpu::OwnFaultPath(fault), contents));
}
inline void EndGpuFault(const char* fault) { fs::remove(simulated_gpu::OwnFaultPath(fault)); }

}  // namespace rankherd
