// An NCCL table that works on host memory, between processes, by passing files.
//
// It keeps the parts of NCCL's contract that a caller can get wrong: calls finish later than they
// return, nothing may be called until Ready(), and data moves only as the stream gets to it.
#pragma once

#include <atomic>
#include <memory>

#include "collectives/nccl_api.h"

namespace rankherd {

// What a test can do to the device, from any thread.
struct SimulatedGpu {
  // Ready() then reports this code, as a communicator's asynchronous error.
  std::atomic<int> async_error = 0;
  // Work::Wait() does not block. Otherwise the host stands in for the compute stream.
  std::atomic<bool> host_runs_ahead = false;
  // A kernel before the collective does not end.
  std::atomic<bool> compute_stalls = false;
  // The collective's own kernel does not.
  std::atomic<bool> links_stall = false;
  std::atomic<bool> abort_blocks = false;
};

// `gpu` must outlive it.
std::unique_ptr<NcclApi> NewSimulatedNccl(const SimulatedGpu& gpu);

}  // namespace rankherd
