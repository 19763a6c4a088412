// Which weights a rank holds, where they lie in its memory, and what Hugging Face calls them.
//
// A model is a list of blocks: those of any vision tower, the embedding, each layer, and the head.
// A layer's experts are a block of their own. What a rank computes with of a block is one flat
// buffer, the unit of gathering, gradient reduction and optimizer work. Pipeline stages divide the
// blocks. Tensor or expert parallelism decides what is in a buffer. ZeRO then cuts it into equal
// shards, one a replica.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "models/model_config.h"
#include "sharding/mesh.h"
#include "sharding/slice.h"

namespace rankherd {

enum class Param : uint8_t {
  kEmbedding,
  kAttentionNorm,
  kAttentionNormBias,
  kQkv,
  kQkvBias,
  kQueryNorm,
  kKeyNorm,
  kAttentionOutput,
  kAttentionOutputBias,
  kMlpNorm,
  kMlpNormBias,
  kRouter,
  // Without a gate, only the way up. Experts have theirs one below the other, as with kDown.
  kGateUp,
  kGateUpBias,
  kDown,
  kDownBias,
  kFinalNorm,
  // Absent where it is tied to kEmbedding.
  kUnembedding,
  kPatches,
  kPatchesBias,
  kPositionTable,
  kCount,
};

// Matrix kernels are fastest on operands that start at a cache line or better. Every parameter and
// every shard starts at a multiple of this many elements.
inline constexpr int64_t kAlignment = 64;

// The model's sizes on one rank. They are the same on all ranks: the MLP, the vocabulary and the
// experts are padded with zeros, which training leaves at zero.
struct LocalSizes {
  LocalSizes(const ModelConfig& config, const Partition& partition);

  int64_t heads;
  int64_t kv_heads;
  int64_t intermediate;
  int64_t vocabulary;
  int64_t experts;
};

struct BlockLayout {
  enum class Kind : uint8_t {
    kPatches,
    kVisionLayer,
    kMerger,
    kEmbedding,
    // Attention, and the MLP unless experts follow.
    kLayer,
    // With their norm and their router.
    kExperts,
    kHead,
  };

  // What the model computes with: a row-major tensor in the block's whole buffer. Projections of
  // the same input are fused into one.
  struct Parameter {
    Param id;
    int64_t offset;
    std::vector<int64_t> shape;
  };

  bool in_tower() const { return kind < Kind::kEmbedding; }

  Kind kind;
  // As in "embedding", "layer.7", "layer.7.experts" or "vision.layer.7".
  std::string name;
  // Of its layer. For a merger, the level of the features that it makes.
  int64_t index = 0;
  // So many consecutive ranks of a stage divide it, and a stage has so many such runs.
  int ways = 1;
  int replicas = 1;
  // The stage that runs it.
  int stage = 0;
  // What comes out of it is the output of the decoder's layer `index`.
  bool ends_layer = false;
  bool frozen = false;
  std::vector<Parameter> parameters = {};
  // Of the whole buffer. Padding is zero.
  int64_t elements = 0;
};

// A tensor as a checkpoint has it, and one rank's part of it.
struct ShardedTensor {
  // Stacked experts have three axes, of which the first two make the rows.
  bool is_experts() const { return shape.size() == 3; }
  Box whole() const;

  std::string name;
  std::vector<int64_t> shape;
  // In the whole buffer of its block, whose index is `slice.buffer`.
  Slice slice;
  // So many consecutive ranks of the block's ways have the same part. What each finds for its
  // gradient is only a term of the sum.
  int copies = 1;
};

// The lists of blocks and tensors are the whole model's, also in a stage that holds only some.
struct WeightLayout {
  // `spread` suits the model; see layout_check.h.
  explicit WeightLayout(ModelConfig model, Partition spread = {}, int mesh_rank = 0);

  int stage() const { return rank / partition.stage_ranks(); }
  bool is_last_stage() const { return stage() == partition.pp - 1; }
  // A tied embedding is on the last stage too. The two are kept equal, and the first counts.
  bool IsSpare(size_t block) const {
    return block == unembedding_block() && is_last_stage() && blocks[block].stage != stage();
  }
  bool Holds(size_t block) const {
    if (partition.only_trained && blocks[block].frozen) return false;
    return blocks[block].stage == stage() || IsSpare(block);
  }
  bool Divides(size_t block) const { return partition.divided && blocks[block].replicas > 1; }
  int ReplicaOf(size_t block, int mesh_rank) const {
    return mesh_rank % partition.stage_ranks() / blocks[block].ways;
  }

  // What this rank keeps of a block's whole buffer.
  int64_t HeldElements(size_t block) const {
    if (!Holds(block)) return 0;
    return blocks[block].elements / (Divides(block) ? blocks[block].replicas : 1);
  }
  int64_t HeldOffset(size_t block) const { return OffsetOf(block, rank); }
  // All that it keeps, by tensor. Offsets are into what it keeps of each block.
  std::vector<Slice> HeldSlices() const { return SlicesOf(rank); }
  // The same for another rank of its stage, whose whole buffers are as this one's.
  std::vector<Slice> SlicesOf(int mesh_rank) const;

  size_t head_block() const { return blocks.size() - 1; }
  size_t unembedding_block() const {
    return config.tied_embeddings ? embedding_block : head_block();
  }
  // The token of the first row of this rank's embedding and unembedding.
  int64_t first_token() const { return rank % partition.tp * local.vocabulary; }

  ModelConfig config;
  Partition partition;
  int rank;
  LocalSizes local;
  std::vector<BlockLayout> blocks;
  // In the order of their blocks.
  std::vector<ShardedTensor> tensors;
  // Those before it are the tower's.
  size_t embedding_block = 0;
  // The blocks that this rank's stage runs, in order.
  std::vector<size_t> path;

 private:
  int64_t OffsetOf(size_t block, int mesh_rank) const {
    return Divides(block) ? HeldElements(block) * ReplicaOf(block, mesh_rank) : 0;
  }
};

}  // namespace rankherd
