#include "storage/snapshot.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <cstring>

#include "common/log.h"
#include "common/status.h"
#include "rankherd/progress.h"
#include "runtime/agent_link.h"
#include "storage/checkpoint_reader.h"

namespace rankherd {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

bool IsOnThisNode(const wire::StoredShard::Copy& copy) {
  return copy.agent().node() == AgentLink::Current()->assignment().node();
}

}  // namespace

uint64_t SumOfWords(std::span<const float> values) {
  uint64_t sum = 0;
  for (size_t i = 0; i + 1 < values.size(); i += 2) {
    uint64_t word = 0;
    std::memcpy(&word, &values[i], sizeof word);
    sum += word;
  }
  return sum;
}

ShardLayout::ShardLayout(const ModelConfig& config, const Partition& optimizer, int rank)
    : weights_(config, optimizer.Divided(), rank), starts_{0} {
  for (size_t block = 0; block < blocks(); ++block)
    starts_.push_back(starts_.back() + weights_.HeldElements(block));
}

ShardLayout::ShardLayout(const ModelConfig& config, const wire::ShardLabel& label)
    : ShardLayout(config, Partition::OfOptimizer(Mesh::Of(label.mesh().parallel())), label.rank()) {
}

int64_t ShardLayout::OffsetOf(size_t state, size_t block) const {
  return kFloatBytes * (static_cast<int64_t>(state) * starts_.back() + starts_[block]);
}

int64_t ShardLayout::bytes() const { return OffsetOf(kSavedStates.size(), 0); }

std::vector<Overlap> OverlapsOf(const WeightLayout& wanted, int rank, const WeightLayout& stored,
                                size_t block) {
  // With another `dp`, a block's buffer differs only in the padding at its end.
  const BlockLayout& now = wanted.blocks[block];
  const BlockLayout& then = stored.blocks[block];
  const int64_t size = now.elements / now.replicas;
  const int64_t stored_size = then.elements / then.replicas;
  const int64_t first = size * wanted.ReplicaOf(block, rank);
  const int first_rank =
      rank / wanted.partition.stage_ranks() * stored.partition.stage_ranks() + rank % now.ways;
  std::vector<Overlap> overlaps;
  for (int64_t replica = stored_size == 0 ? then.replicas : first / stored_size;
       replica < then.replicas && replica * stored_size < first + size; ++replica) {
    overlaps.push_back(
        {first_rank + static_cast<int>(replica) * then.ways, replica * stored_size - first});
  }
  return overlaps;
}

ShardReader ReaderOf(std::shared_ptr<const File> file) {
  return [file = std::move(file)](int64_t offset, std::span<float> values) -> absl::Status {
    const int64_t bytes = kFloatBytes * std::ssize(values);
    RH_ASSIGN(const int64_t read, file->ReadAt(offset, values.data(), bytes));
    return read == bytes ? absl::OkStatus() : absl::DataLossError("a shard is cut short");
  };
}

absl::StatusOr<ShardReader> ReaderOf(const wire::StoredShard::Copy& copy) {
  if (IsOnThisNode(copy)) {
    RH_ASSIGN(File file, OpenBuffer(copy.buffer(), O_RDONLY));
    return ReaderOf(std::make_shared<const File>(std::move(file)));
  }
  return [agent = AgentLink::Current()->ClientOf(copy.agent()), buffer = copy.buffer()](
             int64_t offset, std::span<float> values) {
    if (AgentLink::interrupted()) return absl::AbortedError("the job is recovering");
    return agent.Read(buffer, offset,
                      {reinterpret_cast<char*>(values.data()), values.size_bytes()});
  };
}

absl::StatusOr<File> OpenBuffer(const wire::ShardBuffer& buffer, int flags) {
  RH_ASSIGN(File file, File::Open(buffer.path(), flags));
  RH_ASSIGN(const uint64_t inode, file.Inode());
  // The path names a descriptor of the agent, which may have been closed and used again.
  if (inode != buffer.inode()) return absl::AbortedError("that snapshot has been given up");
  if (TEMP_FAILURE_RETRY(flock(file.fd(), LOCK_SH)) != 0)
    return absl::ErrnoToStatus(errno, "cannot lock " + buffer.path());
  return file;
}

absl::Status ReadBlock(const ShardReader& read, const ShardLayout& layout,
                       const wire::ShardLabel& label, size_t state, size_t block,
                       absl::FunctionRef<void(int64_t, std::span<float>)> take) {
  const int64_t elements = layout.weights().HeldElements(block);
  std::vector<float> buffer(std::min(elements, AgentClient::kMaxChunkBytes / kFloatBytes));
  uint64_t sum = 0;
  for (int64_t first = 0; first < elements; first += std::ssize(buffer)) {
    const auto values = std::span(buffer).first(std::min(std::ssize(buffer), elements - first));
    RH_TRY(read(layout.OffsetOf(state, block) + kFloatBytes * first, values));
    sum += SumOfWords(values);
    take(first, values);
    ReportProgress();
  }
  if (sum == label.checksums(static_cast<int>(state * layout.blocks() + block)))
    return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat("the ", kSavedStates.at(state), " of ", layout.weights().blocks[block].name,
                   " of ", label.mesh().role(), "/", label.rank(), " has changed in the snapshot"));
}

absl::Status WithAnyCopy(const wire::StoredShard& shard,
                         absl::FunctionRef<absl::Status(const ShardReader&)> use) {
  std::vector<wire::StoredShard::Copy> copies(shard.copies().begin(), shard.copies().end());
  std::ranges::stable_partition(copies, IsOnThisNode);
  absl::Status status = absl::DataLossError("a shard has no copy");
  for (const wire::StoredShard::Copy& copy : copies) {
    const DeclaredWait wait(DeclaredWait::Limit::kIo,
                            "reading a snapshot on node " + copy.agent().node());
    const absl::StatusOr<ShardReader> read = ReaderOf(copy);
    status = read.ok() ? use(*read) : read.status();
    if (status.ok()) break;
    RH_LOG(kWarning, "on node ", copy.agent().node(), ": ", status.message());
  }
  return status;
}

}  // namespace rankherd
