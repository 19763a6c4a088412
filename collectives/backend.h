// This file defines the interface that a Communicator needs from a collective library (NCCL or
// UCC).
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "collectives/torch.h"
#include "rankherd/collective.h"

namespace rankherd {

enum class Operation : uint8_t {
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kBroadcast,
  kSend,
  kReceive,
  kBarrier,
  // The launch of a CUDA graph, which has captured collectives of the group.
  kGraph,
};

// A Collective describes one operation, whose arguments the Communicator has already validated. An
// in-place operation has the same tensor as `input` and `output`.
struct Collective {
  bool point_to_point() const {
    return operation == Operation::kSend || operation == Operation::kReceive;
  }

  Operation operation = Operation::kBarrier;
  at::Tensor input = {};
  at::Tensor output = {};
  Reduction reduction = Reduction::kSum;
  // The root of a broadcast, or the other end of a send or receive.
  int peer = 0;
  // The message tag of a send or receive. On the CPU, sends with different tags may be reordered.
  int tag = 0;
  // For an all-to-all, the number of bytes to send to each rank and to receive from each rank.
  std::vector<int64_t> send_bytes = {};
  std::vector<int64_t> receive_bytes = {};
  // For a graph, this launches it on the compute stream.
  std::function<void()> launch = {};
};

// A StreamEvent marks a point in a device's stream, as a CUDA event does.
class StreamEvent {
 public:
  virtual ~StreamEvent() = default;
  virtual absl::StatusOr<bool> Reached() = 0;
  // Blocks the host until the device has reached this point.
  virtual absl::Status Await() = 0;
};

// A Transfer is a collective in flight. It keeps its tensors alive for as long as the library may
// access them.
class Transfer {
 public:
  virtual ~Transfer() = default;
  // Advances the transfer without blocking, and returns whether it is complete.
  virtual absl::StatusOr<bool> Test() = 0;

  // Makes later kernels on the compute stream wait for this transfer. It is called only if the back
  // end is on_stream().
  virtual absl::Status HoldComputeStream() { return absl::OkStatus(); }
};

enum class Awaited : uint8_t { kPeers, kData };

inline absl::Status CommunicatorAborted() {
  return absl::AbortedError("the communicator was aborted");
}

class Backend {
 public:
  virtual ~Backend() = default;

  virtual absl::StatusOr<std::unique_ptr<Transfer>> Start(const Collective& collective) = 0;

  // Returns whether Start() only enqueues the collective on a device's stream, as NCCL does.
  virtual bool on_stream() const { return false; }
  // Makes the next collective wait for the kernels enqueued on the compute stream so far, and
  // returns an event that fires when they have run. If on_stream(), this precedes each Start().
  virtual absl::StatusOr<std::unique_ptr<StreamEvent>> FollowComputeStream() { return nullptr; }

  // Enqueues `collective` on the current stream, in a way that a CUDA graph can capture.
  virtual absl::Status Capture(const Collective& /*collective*/) {
    return absl::FailedPreconditionError("this group was not connected for CUDA graphs");
  }

  // Closes the connection gracefully, so that the peers can still complete their side of its
  // collectives. All collectives must be complete on this rank.
  virtual void Close() {}

  // Makes every current and later Poll() fail as ABORTED. It may be called from any thread.
  virtual void Abort() { aborted_ = true; }

  // Returns true after Abort(), and also while the worker is being reset. The second case stops
  // back ends that are still connecting, which Abort() cannot reach.
  bool aborted() const;

  // Calls `done` until it returns true or an error. Polling backs off as the wait grows longer, to
  // use less CPU time.
  absl::Status Poll(absl::FunctionRef<absl::StatusOr<bool>()> done,
                    Awaited awaited = Awaited::kData) const;

 private:
  std::atomic<bool> aborted_ = false;
};

// Backends holds a group's two connections. Guards (see guard.h) use a separate connection, so that
// a mismatched collective cannot block or corrupt them.
struct Backends {
  std::shared_ptr<Backend> data;
  std::shared_ptr<Backend> guard;
};

}  // namespace rankherd
