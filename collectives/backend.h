// What a communicator needs from a collective library.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "collectives/torch.h"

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

enum class Reduction : uint8_t { kSum, kMax, kMin };

// Already checked by the communicator. In-place operations have the same tensor on both sides.
struct Collective {
  Operation operation;
  at::Tensor input;
  at::Tensor output;
  Reduction reduction = Reduction::kSum;
  // The root of a broadcast, or the other end of a send or receive.
  int peer = 0;
  // For all-to-all: bytes for each rank, and from each.
  std::vector<int64_t> send_bytes = {};
  std::vector<int64_t> receive_bytes = {};
};

// A collective under way. It keeps its tensors alive for as long as the library may touch them.
class Transfer {
 public:
  virtual ~Transfer() = default;
  // Advances it without blocking, and says whether it is complete.
  virtual absl::StatusOr<bool> Test() = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual absl::StatusOr<std::unique_ptr<Transfer>> Start(const Collective& collective) = 0;

  // From any thread. Every poll, under way or later, then fails as ABORTED.
  virtual void Abort() { aborted_ = true; }

  bool aborted() const { return aborted_; }

  // Repeats `done` until it is true or fails. The longer that takes, the less of a core it uses.
  absl::Status Poll(absl::FunctionRef<absl::StatusOr<bool>()> done) const;

 private:
  std::atomic<bool> aborted_ = false;
};

}  // namespace rankherd
