#include "collectives/communicator.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "absl/cleanup/cleanup.h"
#include "collectives/nccl_backend.h"
#include "collectives/ucc_backend.h"
#include "common/random.h"
#include "common/status.h"
#include "runtime/exception.h"

namespace rankherd {
namespace {

absl::StatusOr<std::unique_ptr<Backend>> ConnectForData(Rendezvous& group,
                                                        [[maybe_unused]] at::Device device,
                                                        [[maybe_unused]] bool for_graphs) {
#if RANKHERD_WITH_CUDA
  if (device.is_cuda()) return ConnectNccl(group, device, for_graphs);
#endif
  return ConnectUcc(group);
}

std::vector<int64_t> InBytes(std::vector<int64_t> counts, const at::Tensor& tensor) {
  for (int64_t& count : counts) count *= tensor.element_size();
  return counts;
}

bool Divides(const std::vector<int64_t>& bytes, const at::Tensor& tensor, int ranks) {
  return std::ssize(bytes) == ranks && std::ranges::min(bytes) >= 0 &&
         std::reduce(bytes.begin(), bytes.end()) == static_cast<int64_t>(tensor.nbytes());
}

}  // namespace

std::unique_ptr<Communicator> Communicator::Connect(Rendezvous& group, at::Device device,
                                                    bool for_graphs) {
  return std::make_unique<Communicator>(group, device, [&]() -> absl::StatusOr<Backends> {
    Backends backends;
    RH_ASSIGN(backends.data, ConnectForData(group, device, for_graphs));
    RH_ASSIGN(backends.guard, ConnectUccForGuards(group));
    return backends;
  });
}

Communicator::Communicator(const Rendezvous& group, at::Device device,
                           absl::FunctionRef<absl::StatusOr<Backends>()> connect)
    : name_(group.name()),
      rank_(group.rank()),
      size_(group.size()),
      device_(device),
      ledger_(std::make_shared<Ledger>(group)) {
  ThrowIfError(ledger_->Connect(connect));
}

Work Communicator::AllReduce(const at::Tensor& tensor, Reduction reduction,
                             std::string_view label) {
  return Start({Operation::kAllReduce, tensor, tensor, reduction}, label);
}

Work Communicator::AllGather(const at::Tensor& output, const at::Tensor& input,
                             std::string_view label) {
  return Start({Operation::kAllGather, input, output}, label);
}

Work Communicator::ReduceScatter(const at::Tensor& output, const at::Tensor& input,
                                 Reduction reduction, std::string_view label) {
  return Start({Operation::kReduceScatter, input, output, reduction}, label);
}

Work Communicator::AllToAll(const at::Tensor& output, const std::vector<int64_t>& receive_counts,
                            const at::Tensor& input, const std::vector<int64_t>& send_counts,
                            std::string_view label) {
  return Start({.operation = Operation::kAllToAll,
                .input = input,
                .output = output,
                .send_bytes = InBytes(send_counts, input),
                .receive_bytes = InBytes(receive_counts, output)},
               label);
}

Work Communicator::Broadcast(const at::Tensor& tensor, int root, std::string_view label) {
  return Start(
      {.operation = Operation::kBroadcast, .input = tensor, .output = tensor, .peer = root}, label);
}

Work Communicator::Send(const at::Tensor& tensor, int to, std::string_view label) {
  return Start({.operation = Operation::kSend, .input = tensor, .output = tensor, .peer = to},
               label);
}

Work Communicator::Receive(const at::Tensor& tensor, int from, std::string_view label) {
  return Start({.operation = Operation::kReceive, .input = tensor, .output = tensor, .peer = from},
               label);
}

Work Communicator::Barrier(std::string_view label) {
  // NCCL has no barrier, so its back end all-reduces this tensor instead.
  const at::Tensor token = at::zeros({1}, at::TensorOptions(device_).dtype(at::kInt));
  return Start({Operation::kBarrier, token, token}, label);
}

uint64_t Communicator::Capture(absl::FunctionRef<void()> record) {
  captured_ = 0;
  const absl::Cleanup end = [this] { captured_.reset(); };
  record();
  return captured_.value_or(0);
}

Work Communicator::Replay(uint64_t digest, std::function<void()> launch, const at::Tensor& output) {
  return Start({.operation = Operation::kGraph,
                .input = output,
                .output = output,
                .launch = std::move(launch)},
               absl::StrCat("graph.", absl::Hex(digest)));
}

absl::Status Communicator::Check(const Collective& collective) const {
  const auto& [operation, input, output, reduction, peer, tag, send_bytes, receive_bytes, launch] =
      collective;
  const auto misuse = [](std::string_view what) { return absl::FailedPreconditionError(what); };
  if (!input.is_contiguous() || !output.is_contiguous())
    return misuse("a tensor is not contiguous");
  if (input.device() != device_ || output.device() != device_)
    return misuse("a tensor is on another device");
  if (input.scalar_type() != output.scalar_type()) return misuse("input and output differ in type");

  if (peer < 0 || peer >= size_ || (collective.point_to_point() && peer == rank_)) {
    return misuse(absl::StrCat("rank ", peer, " is not a possible peer"));
  }
  static constexpr std::array kReducible = {at::kFloat, at::kDouble, at::kBFloat16, at::kInt,
                                            at::kLong};
  if ((operation == Operation::kAllReduce || operation == Operation::kReduceScatter) &&
      std::ranges::count(kReducible, input.scalar_type()) == 0) {
    return misuse("this type cannot be reduced");
  }
  if ((operation == Operation::kAllGather && output.numel() != input.numel() * size_) ||
      (operation == Operation::kReduceScatter && input.numel() != output.numel() * size_) ||
      (operation == Operation::kAllToAll &&
       !(Divides(send_bytes, input, size_) && Divides(receive_bytes, output, size_) &&
         send_bytes[rank_] == receive_bytes[rank_]))) {
    return misuse(absl::StrCat("the sizes of input and output do not fit ", size_, " ranks"));
  }
  return absl::OkStatus();
}

Work Communicator::Start(const Collective& collective, std::string_view label) {
  if (const absl::Status misuse = Check(collective); !misuse.ok()) {
    RecordCell record = RecordOf(collective, rank_, label);
    record.group = name_;
    throw StatusError(InCollective(record, misuse));
  }
  if (size_ == 1 && !collective.output.is_same(collective.input))
    collective.output.view(-1).copy_(collective.input.view(-1));
  if (captured_) {
    captured_ = RandomBits({*captured_, RecordOf(collective, rank_, label).digest});
    ThrowIfError(ledger_->backends().data->Capture(collective));
    return {ledger_, {}};
  }
  return {ledger_, ValueOrThrow(ledger_->Start(collective, label))};
}

}  // namespace rankherd
