// The ranks along one axis of a mesh. Most axes have a single rank, and then cost nothing.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "collectives/communicator.h"
#include "runtime/drill.h"

namespace rankherd {

// A collective that may be under way.
class [[nodiscard]] Pending {
 public:
  Pending() = default;
  explicit Pending(Work work) : work_(std::move(work)) {}

  void Wait() {
    if (work_) work_->Wait();
  }

 private:
  std::optional<Work> work_;
};

// A handle, whose copies share one communicator. The contract is that of Communicator.
class ProcessGroup {
 public:
  // Of this rank alone.
  ProcessGroup() = default;
  // Waits for all members.
  static ProcessGroup Join(ActorContext& context, std::string_view name, at::Device device);

  int rank() const { return shared_ ? shared_->communicator->rank() : 0; }
  int size() const { return shared_ ? shared_->communicator->size() : 1; }

  Pending StartAllReduce(const at::Tensor& tensor, std::string_view label,
                         Reduction reduction = Reduction::kSum) const;
  Pending StartAllGather(const at::Tensor& output, const at::Tensor& input,
                         std::string_view label) const;
  Pending StartReduceScatter(const at::Tensor& output, const at::Tensor& input,
                             std::string_view label) const;

  // These wait, work along the first axis, and in a group of one return their argument.
  at::Tensor AllReduce(const at::Tensor& tensor, std::string_view label) const;
  at::Tensor AllGather(const at::Tensor& part, std::string_view label) const;
  at::Tensor ReduceScatter(const at::Tensor& whole, std::string_view label) const;
  void Broadcast(const at::Tensor& tensor, int root, std::string_view label) const;
  // The counts are of elements, by rank. The result has one axis.
  at::Tensor AllToAll(const at::Tensor& outgoing, const std::vector<int64_t>& send_counts,
                      const std::vector<int64_t>& receive_counts, std::string_view label) const;

  // These wait too. Both ends must come to their transfers in the same order.
  void Send(const at::Tensor& tensor, int to, std::string_view label) const;
  void Receive(const at::Tensor& tensor, int from, std::string_view label) const;

  // For a decision that all ranks must take alike. Blocks the host, and settles the group.
  int64_t Agree(int64_t value, Reduction reduction, std::string_view label) const;

  void Settle() const;

  // If a drill asks that of `rank`, its next reduction, gather or transfer here is skipped or
  // misshapen.
  void Rehearse(const Drills& drills, int rank) const;

 private:
  struct Shared {
    std::unique_ptr<Communicator> communicator;
    at::Device device;
    std::optional<wire::Drill::Kind> mistake = {};
  };

  Pending Start(
      const at::Tensor& output, const at::Tensor& input,
      absl::FunctionRef<Work(Communicator&, const at::Tensor&, const at::Tensor&)> start) const;

  std::shared_ptr<Shared> shared_;
};

}  // namespace rankherd
