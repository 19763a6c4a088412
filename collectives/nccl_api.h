// NCCL's calls, with statuses for results and LibTorch's types for arguments. Only the CUDA flavour
// has this.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <string>

#include "collectives/cuda_event.h"

namespace rankherd {

// One non-blocking NCCL communicator, and the stream that it runs on. OK from a call means only
// that NCCL has taken it: until Ready() is true, nothing else may be called but Abort(), or further
// calls inside an open group. It may be used from any thread, but from one at a time.
class NcclApi {
 public:
  explicit NcclApi(c10::cuda::CUDAStream stream) : device_(stream.device()), stream_(stream) {}

  absl::StatusOr<std::string> GetUniqueId();
  absl::Status CommInitRank(int size, const std::string& id, int rank);
  // This is ncclCommGetAsyncError.
  absl::StatusOr<bool> Ready();

  // Finalize() and then Destroy() deliver what has been sent, and may wait for peers. Abort() never
  // waits for a peer, and drops what has not yet left. Both ways free the communicator.
  absl::Status Finalize();
  void Destroy();
  void Abort();

  absl::Status AllReduce(const void* input, void* output, size_t count, at::ScalarType type,
                         Reduction reduction);
  absl::Status ReduceScatter(const void* input, void* output, size_t output_count,
                             at::ScalarType type, Reduction reduction);
  absl::Status AllGather(const void* input, void* output, size_t input_bytes);
  absl::Status Broadcast(void* buffer, size_t bytes, int root);
  absl::Status Send(const void* buffer, size_t bytes, int peer);
  absl::Status Receive(void* buffer, size_t bytes, int peer);
  absl::Status GroupStart();
  absl::Status GroupEnd();

 private:
  absl::Status Checked(std::string_view call, ncclResult_t code) const;
  void Free(ncclResult_t (*call)(ncclComm_t));

  const at::Device device_;
  const c10::cuda::CUDAStream stream_;
  ncclConfig_t config_ = NCCL_CONFIG_INITIALIZER;
  ncclComm_t comm_ = nullptr;
};

// Returns the version of the library that is loaded, as in "2.29.3".
std::string NcclVersion();

}  // namespace rankherd
