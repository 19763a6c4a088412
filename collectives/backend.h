// What a communicator needs from a collective library.
#pragma once

#include <atomic>
#include <cstdint>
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
};

// Already checked by the communicator. In-place operations have the same tensor on both sides.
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
  // On the CPU, sends with different tags may overtake each other.
  int tag = 0;
  // For all-to-all: bytes for each rank, and from each.
  std::vector<int64_t> send_bytes = {};
  std::vector<int64_t> receive_bytes = {};
};

// A point in a device's stream of work.
class StreamEvent {
 public:
  virtual ~StreamEvent() = default;
  virtual absl::StatusOr<bool> Reached() = 0;
};

// A collective under way. It keeps its tensors alive for as long as the library may touch them.
class Transfer {
 public:
  virtual ~Transfer() = default;
  // Advances it without blocking, and says whether it is complete.
  virtual absl::StatusOr<bool> Test() = 0;

  // Makes later kernels wait for it. This is called only for a back end that is on a stream.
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

  // Whether Start() only enqueues, for a device to run later.
  virtual bool on_stream() const { return false; }
  // On a stream, it comes before each Start(). Orders that collective after the kernels so far, and
  // returns the point at which the device has run those.
  virtual absl::StatusOr<std::unique_ptr<StreamEvent>> FollowComputeStream() { return nullptr; }

  // Ends a connection whose collectives are all complete, such that the peers' complete too.
  virtual void Close() {}

  // From any thread. Every poll, under way or later, then fails as ABORTED.
  virtual void Abort() { aborted_ = true; }

  // Also while the worker is being reset, which reaches those that are still connecting.
  bool aborted() const;

  // Repeats `done` until it is true or fails. The longer that takes, the less of a core it uses.
  absl::Status Poll(absl::FunctionRef<absl::StatusOr<bool>()> done,
                    Awaited awaited = Awaited::kData) const;

 private:
  std::atomic<bool> aborted_ = false;
};

// A group's two connections. Guards have their own, where no mismatch can reach them.
struct Backends {
  std::shared_ptr<Backend> data;
  std::shared_ptr<Backend> guard;
};

}  // namespace rankherd
