// The NCCL and CUDA calls that the NCCL back end makes, as a table that tests replace.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "collectives/backend.h"

namespace rankherd {

// One non-blocking NCCL communicator, and the stream that it runs on. OK from a call means only
// that NCCL has taken it: until Ready() is true, nothing else may be called but Abort(), or further
// calls inside an open group. Not thread-safe.
class NcclApi {
 public:
  virtual ~NcclApi() = default;

  virtual absl::StatusOr<std::string> GetUniqueId() = 0;
  virtual absl::Status CommInitRank(int size, const std::string& id, int rank) = 0;
  // ncclCommGetAsyncError.
  virtual absl::StatusOr<bool> Ready() = 0;
  // Also frees the communicator.
  virtual void Abort() = 0;

  // Holds the communicator's stream until what is now on the compute stream has run, and returns
  // that point.
  virtual absl::StatusOr<std::unique_ptr<StreamEvent>> FollowComputeStream() = 0;
  // On the communicator's stream.
  virtual absl::StatusOr<std::unique_ptr<StreamEvent>> RecordEvent() = 0;
  // Until an event of RecordEvent() is reached. False if the host itself is what computes.
  virtual absl::StatusOr<bool> HoldComputeStream(StreamEvent& event) = 0;

  virtual absl::Status AllReduce(const void* input, void* output, size_t count, at::ScalarType type,
                                 Reduction reduction) = 0;
  virtual absl::Status ReduceScatter(const void* input, void* output, size_t output_count,
                                     at::ScalarType type, Reduction reduction) = 0;
  virtual absl::Status AllGather(const void* input, void* output, size_t input_bytes) = 0;
  virtual absl::Status Broadcast(void* buffer, size_t bytes, int root) = 0;
  virtual absl::Status Send(const void* buffer, size_t bytes, int peer) = 0;
  virtual absl::Status Receive(void* buffer, size_t bytes, int peer) = 0;
  virtual absl::Status GroupStart() = 0;
  virtual absl::Status GroupEnd() = 0;
};

// The error of a CUDA call, and that of an NCCL call, whose code may point at a peer.
absl::Status DeviceFailure(at::Device device, std::string_view call, int code,
                           std::string_view text);
absl::Status NcclFailure(at::Device device, std::string_view call, int code, std::string_view text);

// Of the library that is loaded, as in "2.29.3". Empty in a build without CUDA.
std::string NcclVersion();

// The real table, and an event on the device's compute stream. Both throw in a build without CUDA.
std::unique_ptr<NcclApi> NewNcclApi(at::Device device);
std::unique_ptr<StreamEvent> RecordComputeEvent(at::Device device);

}  // namespace rankherd
