// NcclApi wraps NCCL's calls so that they take LibTorch's types and return statuses. Only the CUDA
// build has this file.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <string>

#include "collectives/cuda_event.h"

namespace rankherd {

// An NcclApi is one NCCL communicator, and the stream that it runs on. If it is non-blocking, OK
// from a call means only that NCCL has accepted it. Until Ready() returns true, the only calls
// allowed are Abort() and further calls inside an open group. Any thread may use it, but only one
// at a time.
class NcclApi {
 public:
  explicit NcclApi(c10::cuda::CUDAStream stream) : device_(stream.device()), stream_(stream) {}

  absl::StatusOr<std::string> GetUniqueId();
  absl::Status CommInitRank(int size, const std::string& id, int rank, bool blocking);
  void set_stream(c10::cuda::CUDAStream stream) { stream_ = stream; }
  // Returns whether NCCL has finished processing the last call, according to ncclCommGetAsyncError.
  absl::StatusOr<bool> Ready();

  // There are two ways to free the communicator. Finalize() followed by Destroy() delivers what has
  // been sent, and may wait for peers. Abort() never waits for a peer, and drops unsent data.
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
  c10::cuda::CUDAStream stream_;
  ncclConfig_t config_ = NCCL_CONFIG_INITIALIZER;
  ncclComm_t comm_ = nullptr;
};

// Returns the version of the library that is loaded, as in "2.29.3".
std::string NcclVersion();

}  // namespace rankherd
