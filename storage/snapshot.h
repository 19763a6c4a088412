// This file lays out and reads the shards of a snapshot, which is the state of a job's trained
// models after one step.
//
// The replicas of a role share a snapshot evenly, as under ZeRO, whatever the role's own ZeRO stage
// is. A rank's shard has its part of each block of the weights, and then the same of each of
// AdamW's two moments, all in fp32. The agent of the rank's node keeps the shard in memory (see
// agent/snapshot_store.h), and the agent of another node, its buddy, keeps a second copy.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/file.h"
#include "models/layout/weight_layout.h"
#include "rankherd/wire/snapshot.pb.h"

namespace rankherd {

// Returns the number of the first snapshot that the driver of this attempt takes.
inline int64_t FirstSnapshotOf(int attempt) { return (int64_t{attempt} << 32) + 1; }

// Returns the sum of the 8-byte words of `values` modulo 2^64, which is the checksum of a block.
uint64_t SumOfWords(std::span<const float> values);

class ShardLayout {
 public:
  // `optimizer` is the partition of the role's optimizer state, which need not be divided.
  ShardLayout(const ModelConfig& config, const Partition& optimizer, int rank);
  ShardLayout(const ModelConfig& config, const wire::ShardLabel& label);

  const WeightLayout& weights() const { return weights_; }
  size_t blocks() const { return weights_.blocks.size(); }
  // Returns the offset in bytes of a block. `state` is an index into kSavedStates.
  int64_t OffsetOf(size_t state, size_t block) const;
  int64_t bytes() const;

 private:
  WeightLayout weights_;
  // The number of elements before each block, and at the end the number in all blocks.
  std::vector<int64_t> starts_;
};

// An Overlap says that a rank's shard of a block shares elements with the shard of `rank` in a
// snapshot. Element i of that shard is element i + `shift` of the rank's own.
struct Overlap {
  int rank;
  int64_t shift;
};

// Returns the shards of `block` that cover the shard of `rank`. The two layouts may be those of any
// ranks, and their meshes may differ only in `dp`.
std::vector<Overlap> OverlapsOf(const WeightLayout& wanted, int rank, const WeightLayout& stored,
                                size_t block);

// A ShardReader fills `values` from the byte at `offset` of one copy of a shard.
using ShardReader = std::function<absl::Status(int64_t offset, std::span<float> values)>;

ShardReader ReaderOf(std::shared_ptr<const File> file);
// The copy may be on any node. Only a process of the copy's job can read it.
absl::StatusOr<ShardReader> ReaderOf(const wire::StoredShard::Copy& copy);
// Opens a buffer of this node's agent, and keeps the agent from reusing it while it is open.
absl::StatusOr<File> OpenBuffer(const wire::ShardBuffer& buffer, int flags);

// Reads one block of a shard, and passes it to `take` in pieces, each with the index of its first
// element. Returns DATA_LOSS afterwards if the block does not have its checksum.
absl::Status ReadBlock(const ShardReader& read, const ShardLayout& layout,
                       const wire::ShardLabel& label, size_t state, size_t block,
                       absl::FunctionRef<void(int64_t, std::span<float>)> take);

// Calls `use` with one copy of the shard after another, the nearest first, until a call succeeds.
absl::Status WithAnyCopy(const wire::StoredShard& shard,
                         absl::FunctionRef<absl::Status(const ShardReader&)> use);

}  // namespace rankherd
