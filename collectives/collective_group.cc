// This file implements CollectiveGroup, the public API for collectives, on top of Communicator.
#include <array>
#include <bit>

#include "collectives/communicator.h"
#include "collectives/device.h"
#include "rankherd/collective.h"

namespace rankherd {

// StagedBuffer presents a caller's buffer as a tensor on the group's device.
class StagedBuffer {
 public:
  StagedBuffer(const InBuffer& buffer, at::Device device) {
    static constexpr std::array kTypes = {at::kFloat, at::kDouble, at::kInt, at::kLong, at::kByte};
    if (buffer.tensor_ != nullptr) {
      own_ = staged_ = *buffer.tensor_;
      return;
    }
    own_ = at::from_blob(const_cast<void*>(buffer.data_), {buffer.count_},
                         kTypes[static_cast<size_t>(buffer.element_)]);
    // Raw memory is copied even on the CPU, because an aborted transfer may still access its buffer
    // after the caller has freed the original.
    staged_ = own_.to(device, /*dtype=*/own_.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
  }

  const at::Tensor& operator*() const { return staged_; }

  void WriteBack() const {
    if (!own_.is_same(staged_)) own_.copy_(staged_);
  }

 private:
  at::Tensor own_;
  at::Tensor staged_;
};

struct CollectiveGroup::Parts {
  StagedBuffer Stage(const InBuffer& buffer) const { return {buffer, device}; }

  // A back end may write a part of the output before it has read all of the input, so an input that
  // shares memory with the output is copied.
  at::Tensor StageInput(const InBuffer& buffer, const StagedBuffer& output) const {
    at::Tensor input = *Stage(buffer);
    const auto start = [](const at::Tensor& own) {
      return std::bit_cast<uintptr_t>(own.data_ptr());
    };
    const bool overlaps = start(input) < start(*output) + (*output).nbytes() &&
                          start(*output) < start(input) + input.nbytes();
    return overlaps ? input.clone() : input;
  }

  void Finish(Work work, const StagedBuffer* output = nullptr) const {
    work.Wait();
    communicator->Settle();
    if (output != nullptr) output->WriteBack();
  }

  at::Device device;
  std::unique_ptr<Communicator> communicator;
};

CollectiveGroup::CollectiveGroup(ActorContext& context, std::string_view name) {
  UnregisterOpenMp();
  const at::Device device = OpenDevice(context.device());
  parts_ = std::make_unique<Parts>(
      Parts{device, Communicator::Connect(*ValueOrThrow(context.JoinGroup(name)), device)});
}

CollectiveGroup::CollectiveGroup(CollectiveGroup&&) noexcept = default;
CollectiveGroup& CollectiveGroup::operator=(CollectiveGroup&&) noexcept = default;
CollectiveGroup::~CollectiveGroup() = default;

int CollectiveGroup::rank() const { return parts_->communicator->rank(); }
int CollectiveGroup::size() const { return parts_->communicator->size(); }

void CollectiveGroup::AllReduce(OutBuffer data, Reduction reduction, std::string_view label) {
  const StagedBuffer both = parts_->Stage(data);
  parts_->Finish(parts_->communicator->AllReduce(*both, reduction, label), &both);
}

void CollectiveGroup::ReduceScatter(OutBuffer output, InBuffer input, Reduction reduction,
                                    std::string_view label) {
  const StagedBuffer out = parts_->Stage(output);
  parts_->Finish(
      parts_->communicator->ReduceScatter(*out, parts_->StageInput(input, out), reduction, label),
      &out);
}

void CollectiveGroup::AllGather(OutBuffer output, InBuffer input, std::string_view label) {
  const StagedBuffer out = parts_->Stage(output);
  parts_->Finish(parts_->communicator->AllGather(*out, parts_->StageInput(input, out), label),
                 &out);
}

void CollectiveGroup::AllToAll(OutBuffer output, const std::vector<int64_t>& receive_counts,
                               InBuffer input, const std::vector<int64_t>& send_counts,
                               std::string_view label) {
  const StagedBuffer out = parts_->Stage(output);
  parts_->Finish(parts_->communicator->AllToAll(*out, receive_counts,
                                                parts_->StageInput(input, out), send_counts, label),
                 &out);
}

void CollectiveGroup::Broadcast(OutBuffer data, int root, std::string_view label) {
  const StagedBuffer both = parts_->Stage(data);
  parts_->Finish(parts_->communicator->Broadcast(*both, root, label), &both);
}

void CollectiveGroup::Barrier(std::string_view label) {
  parts_->Finish(parts_->communicator->Barrier(label));
}

void CollectiveGroup::Send(InBuffer data, int to, std::string_view label) {
  parts_->Finish(parts_->communicator->Send(*parts_->Stage(data), to, label));
}

void CollectiveGroup::Receive(OutBuffer data, int from, std::string_view label) {
  const StagedBuffer out = parts_->Stage(data);
  parts_->Finish(parts_->communicator->Receive(*out, from, label), &out);
}

// The shift is one all-to-all, because blocking sends around a ring would deadlock.
void CollectiveGroup::Shift(OutBuffer output, InBuffer input, int distance,
                            std::string_view label) {
  const StagedBuffer out = parts_->Stage(output);
  const at::Tensor in = parts_->StageInput(input, out);
  std::vector<int64_t> receive_counts(size());
  std::vector<int64_t> send_counts(size());
  send_counts[(rank() + size() + distance % size()) % size()] = in.numel();
  receive_counts[(rank() + size() - distance % size()) % size()] = (*out).numel();
  parts_->Finish(parts_->communicator->AllToAll(*out, receive_counts, in, send_counts, label),
                 &out);
}

}  // namespace rankherd
