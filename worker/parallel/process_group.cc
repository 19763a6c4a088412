#include "worker/parallel/process_group.h"

#include <numeric>
#include <utility>

namespace rankherd {
namespace {

at::Tensor EmptyWithRows(const at::Tensor& like, int64_t rows) {
  std::vector<int64_t> shape = like.sizes().vec();
  shape.front() = rows;
  return at::empty(shape, like.options());
}

}  // namespace

ProcessGroup ProcessGroup::Join(ActorContext& context, std::string_view name, at::Device device,
                                bool for_graphs) {
  const std::unique_ptr<Rendezvous> members = ValueOrThrow(context.JoinGroup(name));
  ProcessGroup group;
  group.shared_ =
      std::make_shared<Shared>(Shared{Communicator::Connect(*members, device, for_graphs), device});
  return group;
}

Pending ProcessGroup::Start(
    const at::Tensor& output, const at::Tensor& input,
    absl::FunctionRef<Work(Communicator&, const at::Tensor&, const at::Tensor&)> start) const {
  if (shared_ == nullptr) {
    if (!output.is_same(input)) output.copy_(input);
    return {};
  }
  const std::optional<wire::Drill::Kind> armed_drill =
      std::exchange(shared_->armed_drill, std::nullopt);
  if (!armed_drill) return Pending(start(*shared_->communicator, output, input));
  if (armed_drill == wire::Drill::SKIP_COLLECTIVE) {
    // A skipped all-gather must still fill its output, which may hold counts that size the next
    // collective.
    if (output.numel() > input.numel()) output.view({size(), -1}).copy_(input.flatten());
    return {};
  }
  return Pending(start(*shared_->communicator, at::cat({output, output}), at::cat({input, input})));
}

Pending ProcessGroup::StartAllReduce(const at::Tensor& tensor, std::string_view label,
                                     Reduction reduction) const {
  return Start(tensor, tensor, [&](Communicator& ranks, const at::Tensor& to, const at::Tensor&) {
    return ranks.AllReduce(to, reduction, label);
  });
}

Pending ProcessGroup::StartAllGather(const at::Tensor& output, const at::Tensor& input,
                                     std::string_view label) const {
  return Start(output, input,
               [&](Communicator& ranks, const at::Tensor& to, const at::Tensor& from) {
                 return ranks.AllGather(to, from, label);
               });
}

Pending ProcessGroup::StartReduceScatter(const at::Tensor& output, const at::Tensor& input,
                                         std::string_view label) const {
  return Start(output, input,
               [&](Communicator& ranks, const at::Tensor& to, const at::Tensor& from) {
                 return ranks.ReduceScatter(to, from, Reduction::kSum, label);
               });
}

at::Tensor ProcessGroup::AllReduce(const at::Tensor& tensor, std::string_view label) const {
  StartAllReduce(tensor, label).Wait();
  return tensor;
}

at::Tensor ProcessGroup::AllGather(const at::Tensor& part, std::string_view label) const {
  if (size() == 1) return part;
  at::Tensor whole = EmptyWithRows(part, part.size(0) * size());
  StartAllGather(whole, part.contiguous(), label).Wait();
  return whole;
}

at::Tensor ProcessGroup::ReduceScatter(const at::Tensor& whole, std::string_view label) const {
  if (size() == 1) return whole;
  at::Tensor part = EmptyWithRows(whole, whole.size(0) / size());
  StartReduceScatter(part, whole.contiguous(), label).Wait();
  return part;
}

void ProcessGroup::Broadcast(const at::Tensor& tensor, int root, std::string_view label) const {
  if (size() > 1) shared_->communicator->Broadcast(tensor, root, label).Wait();
}

at::Tensor ProcessGroup::AllToAll(const at::Tensor& outgoing,
                                  const std::vector<int64_t>& send_counts,
                                  const std::vector<int64_t>& receive_counts,
                                  std::string_view label) const {
  if (size() == 1) return outgoing.view(-1);
  at::Tensor incoming =
      at::empty({std::reduce(receive_counts.begin(), receive_counts.end())}, outgoing.options());
  shared_->communicator->AllToAll(incoming, receive_counts, outgoing, send_counts, label).Wait();
  return incoming;
}

void ProcessGroup::Send(const at::Tensor& tensor, int to, std::string_view label) const {
  const at::Tensor dense = tensor.contiguous();
  Start(dense, dense, [&](Communicator& ranks, const at::Tensor&, const at::Tensor& from) {
    return ranks.Send(from, to, label);
  }).Wait();
}

void ProcessGroup::Receive(const at::Tensor& tensor, int from, std::string_view label) const {
  Start(tensor, tensor, [&](Communicator& ranks, const at::Tensor& to, const at::Tensor&) {
    return ranks.Receive(to, from, label);
  }).Wait();
}

int64_t ProcessGroup::Agree(int64_t value, Reduction reduction, std::string_view label) const {
  if (size() == 1) return value;
  const at::Tensor vote = at::full({1}, value, at::TensorOptions(shared_->device).dtype(at::kLong));
  StartAllReduce(vote, label, reduction).Wait();
  Settle();
  return vote.item<int64_t>();
}

void ProcessGroup::Settle() const {
  if (shared_ != nullptr) shared_->communicator->Settle();
}

Pending ProcessGroup::Latest() const {
  return size() == 1 ? Pending() : Pending(shared_->communicator->Latest());
}

uint64_t ProcessGroup::Capture(absl::FunctionRef<void()> record) const {
  if (size() > 1) return shared_->communicator->Capture(record);
  record();
  return 0;
}

void ProcessGroup::Replay(uint64_t digest, const std::function<void()>& launch,
                          const at::Tensor& output) const {
  size() == 1 ? launch() : shared_->communicator->Replay(digest, launch, output).Wait();
}

void ProcessGroup::ArmDrills(const Drills& drills, int rank) const {
  for (const wire::Drill::Kind kind : {wire::Drill::SKIP_COLLECTIVE, wire::Drill::WRONG_SHAPE}) {
    if (shared_ != nullptr && BeginDrill(drills, rank, kind)) shared_->armed_drill = kind;
  }
}

}  // namespace rankherd
