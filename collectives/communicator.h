// Communicator runs collectives among the members of a group, through NCCL on CUDA and through UCC
// on the CPU.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "collectives/ledger.h"
#include "rankherd/actor.h"
#include "runtime/exception.h"

namespace rankherd {

// Work is a handle to a collective that has started. Do not touch the collective's tensors until
// Wait() returns.
class [[nodiscard]] Work {
 public:
  // Waits until the result may be used. On CUDA, the compute stream waits and the host does not
  // block.
  void Wait() { ThrowIfError(ledger_->Wait(ticket_)); }
  // Works like Communicator::Settle(), but ignores the collectives that started later.
  void Settle() { ThrowIfError(ledger_->AwaitOnHost(ticket_)); }

 private:
  friend class Communicator;

  Work(std::shared_ptr<Ledger> ledger, Ledger::Ticket ticket)
      : ledger_(std::move(ledger)), ticket_(std::move(ticket)) {}

  std::shared_ptr<Ledger> ledger_;
  Ledger::Ticket ticket_;
};

// All members must start the same collectives in the same order, with the same shapes and labels.
// If a collective is part of a call to the whole gang, all members must start it within that same
// call. These rules are checked, and a violation fails the job as COLLECTIVE_MISMATCH.
//
// Several collectives may be in flight at once. Tensors must be contiguous and on the
// communicator's device. Only Abort() may be called from another thread. Failures are thrown as
// StatusError.
class Communicator {
 public:
  // Connects to the group, and blocks until all members have joined. If `for_graphs` is set, CUDA
  // graphs can capture its collectives, which takes a second NCCL communicator.
  static std::unique_ptr<Communicator> Connect(Rendezvous& group, at::Device device,
                                               bool for_graphs = false);

  // Uses the back ends that `connect` returns. A group of one rank never calls `connect`.
  Communicator(const Rendezvous& group, at::Device device,
               absl::FunctionRef<absl::StatusOr<Backends>()> connect);

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Reductions take f32, f64, bf16, i32 and i64. The other operations take any type.
  Work AllReduce(const at::Tensor& tensor, Reduction reduction, std::string_view label);
  // Fills `output` with the members' inputs, concatenated in rank order.
  Work AllGather(const at::Tensor& output, const at::Tensor& input, std::string_view label);
  // Fills `output` with this rank's even share of the reduced inputs.
  Work ReduceScatter(const at::Tensor& output, const at::Tensor& input, Reduction reduction,
                     std::string_view label);
  // The counts give the number of elements from and for each rank, and may be 0.
  Work AllToAll(const at::Tensor& output, const std::vector<int64_t>& receive_counts,
                const at::Tensor& input, const std::vector<int64_t>& send_counts,
                std::string_view label);
  Work Broadcast(const at::Tensor& tensor, int root, std::string_view label);
  // The two ends of a pair must start their sends and receives in matching order.
  Work Send(const at::Tensor& tensor, int to, std::string_view label);
  Work Receive(const at::Tensor& tensor, int from, std::string_view label);
  Work Barrier(std::string_view label);

  // Calls `record`, and puts the collectives that it starts on the current stream, unchecked, where
  // a CUDA graph can capture them. Returns a digest of them. NCCL connects at a collective's first
  // use, so run them once within Replay() before capturing them.
  uint64_t Capture(absl::FunctionRef<void()> record);
  // Calls `launch`, which must launch a graph that has captured collectives and writes `output`.
  // The graph counts as one collective, and the ranks check that theirs have the same `digest`.
  // Destroy all graphs before the communicator, because NCCL waits for that.
  Work Replay(uint64_t digest, std::function<void()> launch, const at::Tensor& output);

  // Returns a handle to the whole group's latest collective.
  Work Latest() const { return {ledger_, ledger_->Latest()}; }

  // Blocks until all collectives so far are complete, and the ranks have checked that each one
  // matched. On CUDA, data moves before that check ends. So call this before a result leaves the
  // actor or changes its weights.
  void Settle() { ThrowIfError(ledger_->Settle()); }

  // Ends this rank's waits, and makes all its later calls fail. It may be called from any thread.
  void Abort() { ledger_->Abort(); }

 private:
  Work Start(const Collective& collective, std::string_view label);
  absl::Status Check(const Collective& collective) const;

  const std::string name_;
  const int rank_;
  const int size_;
  const at::Device device_;
  const std::shared_ptr<Ledger> ledger_;
  // During Capture(), this is the digest of the collectives so far.
  std::optional<uint64_t> captured_;
};

}  // namespace rankherd
