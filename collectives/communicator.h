// Collectives among the members of a group: through NCCL on CUDA, and through UCC on the CPU.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "collectives/ledger.h"
#include "rankherd/actor.h"
#include "runtime/exception.h"

namespace rankherd {

// A started collective. Its tensors must be left alone until Wait() returns.
class [[nodiscard]] Work {
 public:
  // After it, the result may be used. On CUDA that does not block the host: the compute stream
  // waits.
  void Wait() { ThrowIfError(ledger_->Wait(ticket_)); }

 private:
  friend class Communicator;

  Work(std::shared_ptr<Ledger> ledger, Ledger::Ticket ticket)
      : ledger_(std::move(ledger)), ticket_(std::move(ticket)) {}

  std::shared_ptr<Ledger> ledger_;
  Ledger::Ticket ticket_;
};

// All members must start the same collectives, with the same shapes and labels, in the same order,
// and if one call to their whole gang brought them here, within that call. This is checked, and the
// job fails as COLLECTIVE_MISMATCH. Several may be under way at once. Tensors are contiguous and on
// the communicator's device. For one thread, apart from Abort(). Failures are thrown as
// StatusError.
class Communicator {
 public:
  // Waits for all members.
  static std::unique_ptr<Communicator> Connect(Rendezvous& group, at::Device device);

  // `connect` is not called for a group of one.
  Communicator(const Rendezvous& group, at::Device device,
               absl::FunctionRef<absl::StatusOr<Backends>()> connect);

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

  // Blocks until all collectives so far are complete, and the ranks have agreed on each. On CUDA
  // data moves before they have, so no result may leave the actor or change its weights without
  // this.
  void Settle() { ThrowIfError(ledger_->Settle()); }

  // From any thread. Releases this rank's waits, and fails all its later calls.
  void Abort() { ledger_->Abort(); }

 private:
  Work Start(const Collective& collective, std::string_view label);
  absl::Status Check(const Collective& collective) const;

  const std::string name_;
  const int rank_;
  const int size_;
  const at::Device device_;
  const std::shared_ptr<Ledger> ledger_;
};

}  // namespace rankherd
