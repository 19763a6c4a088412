#include "worker/checkpoint/snapshotter.h"

#include <fcntl.h>

#include "common/math.h"
#include "common/parallel.h"
#include "common/status.h"
#include "common/text.h"
#include "rankherd/progress.h"
#include "runtime/agent_link.h"
#include "worker/memory/weight_checksums.h"

namespace rankherd {
namespace {

// With two lanes, one piece leaves the GPU while another is written.
constexpr int kGpuLanes = 2;
constexpr int kNetworkLanes = 4;

// Returns the time for which a copy may stand still. It outlasts the wait for the buddy, so that a
// broken link is not taken for a hang.
absl::Duration StallLimit() {
  const AgentLink* link = AgentLink::Current();
  return link == nullptr ? absl::InfiniteDuration()
                         : 2 * absl::Milliseconds(link->assignment().patience_ms());
}

absl::Status SendToBuddy(const AgentClient& buddy, const File& file, const wire::BeginShard& begin,
                         wire::SealedShard sealed, const std::function<void()>& advanced) {
  constexpr int64_t kChunk = AgentClient::kMaxChunkBytes;
  RH_ASSIGN(*sealed.mutable_buffer(), buddy.Begin(begin));
  RH_TRY(ForEachInParallel(DivideUp(begin.bytes(), kChunk), kNetworkLanes,
                           [&](int64_t index, int /*lane*/) -> absl::Status {
                             wire::ShardBytes request;
                             *request.mutable_buffer() = sealed.buffer();
                             request.set_offset(index * kChunk);
                             std::string& data = *request.mutable_data();
                             data.resize(std::min(kChunk, begin.bytes() - request.offset()));
                             RH_TRY(file.ReadAt(request.offset(), data.data(), std::ssize(data)));
                             advanced();
                             return buddy.Write(std::move(request));
                           }));
  return buddy.Seal(sealed);
}

// Only an error that names its kind is a fault. Any other means that a node cannot keep snapshots.
absl::StatusOr<wire::CommitReply> ReplyFor(const absl::Status& outcome) {
  // The driver may be waiting for the same broken link, so the controller is told directly.
  if (absl::IsUnavailable(outcome)) AgentLink::Current()->ReportFault(outcome);
  if (ErrorIn(outcome)) return outcome;
  wire::CommitReply reply;
  if (!outcome.ok()) reply.set_refusal(ValidUtf8(outcome.message()));
  return reply;
}

}  // namespace

Snapshotter::Snapshotter(at::Device device, HostMemory& host) {
  for (int lane = 0; lane < (device.is_cuda() ? kGpuLanes : 1); ++lane)
    copiers_.emplace_back(device, host);
}

absl::StatusOr<std::vector<uint64_t>> Snapshotter::Fill(const File& file, const Shard& shard,
                                                        const Advanced& advanced) {
  const size_t blocks = shard.layout->blocks();
  std::vector<uint64_t> sums(shard.states.size() * blocks);
  const auto copy_block = [&](int64_t index, int lane) -> absl::Status {
    const at::Tensor& values = shard.states[index / blocks].blocks[index % blocks];
    const int64_t offset = shard.layout->OffsetOf(index / blocks, index % blocks);
    for (int64_t first = 0; first < values.numel();) {
      RH_ASSIGN(const std::span<const float> piece, copiers_[lane].Read(values, first));
      sums[index] += SumOfWords(piece);
      RH_TRY(file.WriteAt(offset + first * int64_t{sizeof(float)},
                          {reinterpret_cast<const char*>(piece.data()), piece.size_bytes()}));
      first += std::ssize(piece);
      ++copied_pieces_;
      advanced();
    }
    return absl::OkStatus();
  };
  RH_TRY(ForEachInParallel(std::ssize(sums), static_cast<int>(copiers_.size()), copy_block));
  for (size_t block = 0; block < shard.weight_checksums.size(); ++block) {
    if (sums[block] != shard.weight_checksums[block])
      return WeightsChanged(shard.layout->weights().blocks[block].name);
  }
  return sums;
}

absl::StatusOr<std::shared_ptr<const File>> Snapshotter::StoreHere(const Shard& shard,
                                                                   wire::ShardLabel label,
                                                                   const wire::BeginShard& begin,
                                                                   wire::SealedShard& sealed,
                                                                   const Advanced& advanced) {
  const AgentLink& link = *AgentLink::Current();
  const AgentClient agent = link.ClientOf(link.own_agent());
  RH_ASSIGN(*sealed.mutable_buffer(), agent.Begin(begin));
  RH_ASSIGN(File file, OpenBuffer(sealed.buffer(), O_RDWR));
  RH_ASSIGN(const std::vector<uint64_t> sums, Fill(file, shard, advanced));
  label.mutable_checksums()->Assign(sums.begin(), sums.end());
  sealed.set_label(label.SerializeAsString());
  RH_TRY(agent.Seal(sealed));
  return std::make_shared<const File>(std::move(file));
}

void Snapshotter::Take(Shard shard, wire::ShardLabel label, const wire::CommitRequest& request,
                       const Responder<wire::CommitReply>& responder) {
  AwaitCopy();
  thread_ = {};
  std::promise<absl::StatusOr<std::shared_ptr<const File>>> copied;
  copy_ = copied.get_future();
  copied_rank_ = label.rank();
  const Advanced advanced = [responder, limit = StallLimit()] {
    responder.ExpectWithin(limit, "storing a snapshot");
  };
  advanced();
  thread_ = std::jthread([this, shard = std::move(shard), label = std::move(label), request,
                          responder, advanced,
                          copied = std::move(copied)](const std::stop_token& stop) mutable {
    const AgentLink& link = *AgentLink::Current();
    wire::BeginShard begin;
    begin.set_job(link.assignment().job());
    begin.set_snapshot(request.snapshot());
    *begin.mutable_kept() = request.kept();
    begin.set_bytes(shard.layout->bytes());
    wire::SealedShard sealed;
    sealed.set_step(request.step().SerializeAsString());
    const auto file = StoreHere(shard, std::move(label), begin, sealed, advanced);
    std::exchange(copied, {}).set_value(file);
    absl::Status outcome = file.status();
    if (file.ok() && request.has_buddy())
      outcome = SendToBuddy(link.ClientOf(request.buddy(), stop), **file, begin, sealed, advanced);
    if (!stop.stop_requested()) responder.Send(ReplyFor(outcome));
  });
}

absl::Status Snapshotter::ReservePrivate(int64_t bytes) {
  if (private_ != nullptr) return absl::OkStatus();
  RH_ASSIGN(File file, File::InMemory("rankherd-checkpoint", bytes));
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "allocating memory for checkpoints");
  if (const int error = bytes > 0 ? posix_fallocate(file.fd(), 0, bytes) : 0; error != 0)
    return absl::ErrnoToStatus(error, "cannot allocate memory for checkpoints");
  private_ = std::make_shared<const File>(std::move(file));
  return absl::OkStatus();
}

Snapshotter::Copy Snapshotter::CopyFor(Shard shard) {
  const int rank = shard.layout->weights().rank;
  if (copied_rank_ == rank &&
      (copy_.wait_for(std::chrono::seconds(0)) != std::future_status::ready || copy_.get().ok()))
    return copy_;
  AwaitCopy();
  const absl::Status reserved = ReservePrivate(shard.layout->bytes());
  copied_rank_ = rank;
  copy_ = std::async(
      std::launch::async,
      [this, reserved, shard = std::move(shard)]() -> absl::StatusOr<std::shared_ptr<const File>> {
        RH_TRY(reserved);
        RH_TRY(Fill(*private_, shard, [] {}));
        return private_;
      });
  return copy_;
}

void Snapshotter::AwaitCopy() {
  if (!copy_.valid()) return;
  const DeclaredWait wait(StallLimit(), "waiting for its copy of the training state");
  for (int64_t seen = 0;
       copy_.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready;) {
    if (const int64_t now = copied_pieces_; std::exchange(seen, now) != now) ReportProgress();
  }
}

void Snapshotter::DropCopy() {
  AwaitCopy();
  copy_ = {};
  copied_rank_.reset();
}

absl::Status RestoreShard(const Snapshotter::Shard& shard,
                          const google::protobuf::RepeatedPtrField<wire::StoredShard>& stored) {
  const WeightLayout& wanted = shard.layout->weights();
  for (const wire::StoredShard& source : stored) {
    const ShardLayout layout(wanted.config, source.label());
    const auto read_block = [&](const ShardReader& read, size_t block,
                                int64_t shift) -> absl::Status {
      for (size_t state = 0; state < shard.states.size(); ++state) {
        const at::Tensor& own = shard.states[state].blocks[block];
        const auto take = [&](int64_t first, std::span<float> values) {
          const int64_t start = std::max<int64_t>(first + shift, 0);
          const int64_t count = std::min(first + shift + std::ssize(values), own.numel()) - start;
          if (count > 0)
            own.narrow(0, start, count)
                .copy_(at::from_blob(&values[start - first - shift], {count}));
        };
        RH_TRY(ReadBlock(read, layout, source.label(), state, block, take));
      }
      return absl::OkStatus();
    };
    RH_TRY(WithAnyCopy(source, [&](const ShardReader& read) -> absl::Status {
      for (size_t block = 0; block < layout.blocks(); ++block) {
        if (!wanted.Holds(block)) continue;
        for (const auto [rank, shift] : OverlapsOf(wanted, wanted.rank, layout.weights(), block)) {
          if (rank == source.label().rank()) RH_TRY(read_block(read, block, shift));
        }
      }
      return absl::OkStatus();
    }));
  }
  return absl::OkStatus();
}

}  // namespace rankherd
