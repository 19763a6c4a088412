// A simulated NCCL communicator.
//
// It keeps the parts of NCCL's behaviour that a caller can get wrong. A non-blocking call takes
// effect only after it has returned. A send blocks its stream until the receive has begun. The
// first use of a peer takes device memory. An abort drops what is unsent, and leaves garbage where
// data was to arrive. Only a blocking communicator can be captured, and freeing it waits until its
// graphs are destroyed.
#pragma once

#include <nccl.h>

#include <atomic>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "tests/simulated_gpu/nccl_links.h"
#include "tests/simulated_gpu/stream.h"

namespace rankherd::simulated_gpu {

struct NcclKernel {
  cudaStream_t stream = nullptr;
  // The algorithms and peers that it needs to have set up.
  std::set<std::string> connections = {};
  std::vector<Traffic> by_peer = {};
  // Runs once the data has moved, or has been scribbled over.
  Task finish = {};
  bool is_large_gather = false;
};

class NcclCommunicator {
 public:
  NcclCommunicator(const std::string& id, int rank, int size, bool blocking);
  NcclCommunicator(const NcclCommunicator&) = delete;
  ~NcclCommunicator();

  int rank() const { return rank_; }
  int size() const { return size_; }

  // ncclCommGetAsyncError. Polling is what advances a call that is in progress.
  ncclResult_t Poll();

  ncclResult_t Launch(NcclKernel kernel);
  ncclResult_t Finalize();
  void Destroy();
  void Abort();

 private:
  void Connect(const std::string& id);
  ncclResult_t Defer(const char* call, std::function<ncclResult_t()> action);
  ncclResult_t Submit(const std::shared_ptr<NcclKernel>& kernel);
  void Run(NcclKernel kernel);
  void AwaitGraphs() const;
  bool TakeMemory(size_t bytes);

  const int rank_;
  const int size_;
  const int device_;
  const bool blocking_;
  // Each captured kernel holds a reference to this.
  const std::shared_ptr<int> in_graphs_ = std::make_shared<int>();
  Links links_;
  std::atomic<ncclResult_t> state_ = ncclInProgress;
  // Returns ncclInProgress for as long as it has to be called again.
  std::function<ncclResult_t()> deferred_;
  int polls_until_deferred_ = 0;
  std::set<std::string> connections_;
  size_t memory_bytes_ = 0;
  Event last_kernel_;
  std::thread connecting_;
};

}  // namespace rankherd::simulated_gpu
