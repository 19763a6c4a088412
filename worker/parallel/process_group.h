// A ProcessGroup runs collectives among the ranks along one axis of a mesh. Most axes have a single
// rank, and their collectives cost nothing.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "collectives/communicator.h"
#include "runtime/drill.h"

namespace rankherd {

// Pending is a handle to a collective that may still be in flight.
class [[nodiscard]] Pending {
 public:
  Pending() = default;
  explicit Pending(Work work) : work_(std::move(work)) {}

  void Wait() {
    if (work_) work_->Wait();
  }
  void Settle() {
    if (work_) work_->Settle();
  }

 private:
  std::optional<Work> work_;
};

// Copies of a ProcessGroup share one Communicator, and the rules in collectives/communicator.h
// apply to every call.
class ProcessGroup {
 public:
  // Creates a group that has only this rank.
  ProcessGroup() = default;
  // Joins the group `name`, and blocks until all members have joined.
  static ProcessGroup Join(ActorContext& context, std::string_view name, at::Device device,
                           bool for_graphs = false);

  int rank() const { return shared_ ? shared_->communicator->rank() : 0; }
  int size() const { return shared_ ? shared_->communicator->size() : 1; }

  Pending StartAllReduce(const at::Tensor& tensor, std::string_view label,
                         Reduction reduction = Reduction::kSum) const;
  Pending StartAllGather(const at::Tensor& output, const at::Tensor& input,
                         std::string_view label) const;
  Pending StartReduceScatter(const at::Tensor& output, const at::Tensor& input,
                             std::string_view label) const;

  // These three wait for their result. AllReduce() works in place, and the other two gather or
  // scatter along the first axis. In a group of one, they return their argument.
  at::Tensor AllReduce(const at::Tensor& tensor, std::string_view label) const;
  at::Tensor AllGather(const at::Tensor& part, std::string_view label) const;
  at::Tensor ReduceScatter(const at::Tensor& whole, std::string_view label) const;
  void Broadcast(const at::Tensor& tensor, int root, std::string_view label) const;
  // Returns what the other ranks sent, as a 1-D tensor. The counts give the number of elements for
  // and from each rank.
  at::Tensor AllToAll(const at::Tensor& outgoing, const std::vector<int64_t>& send_counts,
                      const std::vector<int64_t>& receive_counts, std::string_view label) const;

  // Send() and Receive() wait for the transfer. Both ends must issue their transfers in the same
  // order.
  void Send(const at::Tensor& tensor, int to, std::string_view label) const;
  void Receive(const at::Tensor& tensor, int from, std::string_view label) const;

  // All-reduces one integer, for a decision that all ranks must make alike. It blocks the host, and
  // calls Settle().
  int64_t Agree(int64_t value, Reduction reduction, std::string_view label) const;

  void Settle() const;
  Pending Latest() const;

  // These work as in Communicator. Replay() also makes later kernels wait for the graph.
  uint64_t Capture(absl::FunctionRef<void()> record) const;
  void Replay(uint64_t digest, const std::function<void()>& launch, const at::Tensor& output) const;

  // If `drills` has a collective fault for `rank`, makes this group skip its next reduction,
  // all-gather, send or receive, or run it with a wrong shape.
  void ArmDrills(const Drills& drills, int rank) const;

 private:
  struct Shared {
    std::unique_ptr<Communicator> communicator;
    at::Device device;
    std::optional<wire::Drill::Kind> armed_drill = {};
  };

  Pending Start(
      const at::Tensor& output, const at::Tensor& input,
      absl::FunctionRef<Work(Communicator&, const at::Tensor&, const at::Tensor&)> start) const;

  std::shared_ptr<Shared> shared_;
};

}  // namespace rankherd
