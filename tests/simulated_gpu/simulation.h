// What tests and the simulated GPUs know of each other. They meet in the simulation's folder, so a
// test can reach any process. docs/gpus.md describes the simulation.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <string>

namespace rankherd::simulated_gpu {

// tests/with-simulated-gpus sets these two. The count of GPUs is 0 outside a simulation.
inline int InstalledGpus() {
  const char* count = std::getenv("SIMULATED_GPUS");
  return count == nullptr ? 0 : static_cast<int>(std::strtol(count, nullptr, 10));
}
inline std::string PathOf(const std::string& name) {
  const char* folder = std::getenv("SIMULATED_GPUS_FOLDER");
  return (folder == nullptr ? "" : folder) + ("/" + name);
}

// The usable memory of an H100 80GB HBM3.
inline constexpr int64_t kMemoryBytes = int64_t{81559} << 20;

// Each process that has used a GPU keeps its counts in the file PID.counts, where they outlive it.
// tests/e2e/simulated_gpus.py lists the same fields.
struct Counts {
  // A graph counts as one launch, and so does a product or a collective.
  int64_t launches;
  int64_t graph_launches;
  int64_t graph_captures;
  // How often the host has waited for the device.
  int64_t syncs;
  // Device memory that LibTorch's allocator has taken from CUDA.
  int64_t reserved_bytes;
  int64_t peak_reserved_bytes;
  // Bytes that were copied between the device and host memory that is not pinned.
  int64_t pageable_bytes;
  int64_t tf32_products;
  int64_t aborted_communicators;
  // Collectives that have waited for kBroadcastsStall to end.
  int64_t stalled_gathers;
  // Kernels that were put into a graph, and so are not among the launches.
  int64_t captured_kernels;
  // Copies that the host has enqueued.
  int64_t copies;
};
inline std::string CountsPath(pid_t process = getpid()) {
  return PathOf(std::to_string(process) + ".counts");
}

// A fault lasts for as long as its file exists. The file NAME affects every process, and NAME.PID
// affects one.

// No compute kernel ends.
inline constexpr const char* kComputeStalls = "compute_stalls";
// Each compute kernel takes a tenth of a second.
inline constexpr const char* kComputeIsSlow = "compute_is_slow";
// One of rankherd's own kernels leaves a part of its result at 0.
inline constexpr const char* kAKernelIsWrong = "a_kernel_is_wrong";
// One of them makes a bad memory access.
inline constexpr const char* kAKernelFaults = "a_kernel_faults";
// A graph skips its first task.
inline constexpr const char* kGraphsAreWrong = "graphs_are_wrong";
// A graph stops after half of its tasks.
inline constexpr const char* kGraphsStall = "graphs_stall";
// No kernel of NCCL moves any data.
inline constexpr const char* kLinksStall = "links_stall";
// These two apply to all-gathers to which each rank gives more than 64 bytes. A damaged one arrives
// with a wrong bit from each peer.
inline constexpr const char* kGathersStall = "gathers_stall";
inline constexpr const char* kGathersAreDamaged = "gathers_are_damaged";
// A kernel of NCCL ends while its data is still with the proxy thread, which sends it only when the
// communicator is used again or finalized.
inline constexpr const char* kProxyLags = "proxy_lags";
// Communicators report the ncclResult_t that the file holds as their asynchronous error.
inline constexpr const char* kNcclFails = "nccl_fails";
inline constexpr const char* kAbortBlocks = "abort_blocks";
inline constexpr const char* kFinalizeBlocks = "finalize_blocks";
// Querying or destroying an event blocks until a communicator has been aborted, as it does while
// another thread holds CUDA's lock and waits for a stuck kernel.
inline constexpr const char* kEventsBlock = "events_block";

inline std::string OwnFaultPath(const char* fault) {
  return PathOf(fault + ("." + std::to_string(getpid())));
}

}  // namespace rankherd::simulated_gpu
