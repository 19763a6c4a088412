// Collectives among the members of a group: through NCCL on CUDA, and through UCC on the CPU.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "collectives/backend.h"
#include "rankherd/actor.h"

namespace rankherd {

// A started collective. Its tensors must be left alone until Wait() returns.
class [[nodiscard]] Work {
 public:
  // Blocks until the result is there, on CUDA too. Throws StatusError on a failure or an abort.
  void Wait();

 private:
  friend class Communicator;

  std::shared_ptr<Backend> backend_;
  // Null once it is complete.
  std::unique_ptr<Transfer> transfer_;
  std::string description_;
};

// All members must start the same collectives in the same order; several may be under way at once.
// Tensors are contiguous and on the communicator's device, and `label` names the call in errors.
// For one thread, apart from Abort(). Failures are thrown as StatusError.
class Communicator {
 public:
  // Waits for all members.
  static std::unique_ptr<Communicator> Connect(Rendezvous& group, at::Device device);

  // `backend` is null for a group of one.
  Communicator(const Rendezvous& group, at::Device device, std::unique_ptr<Backend> backend)
      : name_(group.name()),
        rank_(group.rank()),
        size_(group.size()),
        device_(device),
        backend_(std::move(backend)) {}

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Reductions take f32, f64, bf16, i32 and i64. The other operations take any type.
  Work AllReduce(const at::Tensor& tensor, Reduction reduction, std::string_view label);
  // `output` is the members' inputs, by rank.
  Work AllGather(const at::Tensor& output, const at::Tensor& input, std::string_view label);
  // `output` is this rank's even share of the reduced inputs.
  Work ReduceScatter(const at::Tensor& output, const at::Tensor& input, Reduction reduction,
                     std::string_view label);
  // The counts are of elements, by rank, and may be 0.
  Work AllToAll(const at::Tensor& output, const std::vector<int64_t>& receive_counts,
                const at::Tensor& input, const std::vector<int64_t>& send_counts,
                std::string_view label);
  Work Broadcast(const at::Tensor& tensor, int root, std::string_view label);
  // The two ends of a pair must start their sends and receives in matching order.
  Work Send(const at::Tensor& tensor, int to, std::string_view label);
  Work Receive(const at::Tensor& tensor, int from, std::string_view label);
  Work Barrier(std::string_view label);

  // From any thread. Releases this rank's waits, and fails all its later calls.
  void Abort();

 private:
  Work Start(const Collective& collective, std::string_view label);
  absl::Status Check(const Collective& collective) const;

  const std::string name_;
  const int rank_;
  const int size_;
  const at::Device device_;
  const std::shared_ptr<Backend> backend_;
  int64_t sequence_ = 0;
};

}  // namespace rankherd
