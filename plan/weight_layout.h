// Which weights a rank holds, where they lie in its memory, and what Hugging Face calls them.
//
// A model is a list of blocks: the embedding, each layer, and the head. What a rank computes with
// of a block is one flat buffer, the unit of gathering, gradient reduction and optimizer work.
// Tensor parallelism decides what is in that buffer. ZeRO then cuts it into equal shards, one a
// replica.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "plan/mesh.h"
#include "plan/model_config.h"
#include "plan/slice.h"

namespace rankherd {

enum class Param : uint8_t {
  kEmbedding,
  kAttentionNorm,
  kQkv,
  kQkvBias,
  kQueryNorm,
  kKeyNorm,
  kAttentionOutput,
  kAttentionOutputBias,
  kMlpNorm,
  kGateUp,
  kGateUpBias,
  kDown,
  kDownBias,
  kFinalNorm,
  // Absent where it is tied to kEmbedding.
  kUnembedding,
  kCount,
};

// Matrix kernels are fastest on operands that start at a cache line or better. Every parameter and
// every shard starts at a multiple of this many elements.
inline constexpr int64_t kAlignment = 64;

// The model's sizes on one rank of a tensor-parallel group. They are the same on all of its ranks:
// the MLP and the vocabulary are padded with zeros, which training leaves at zero.
struct LocalSizes {
  LocalSizes(const ModelConfig& config, int tp);

  int64_t heads;
  int64_t kv_heads;
  int64_t intermediate;
  int64_t vocabulary;
};

struct BlockLayout {
  // What the model computes with: a row-major tensor in the block's whole buffer. Projections of
  // the same input are fused into one.
  struct Parameter {
    Param id;
    int64_t offset;
    std::vector<int64_t> shape;
  };

  // "embedding", "layer.7" or "head".
  std::string name;
  std::vector<Parameter> parameters = {};
  // Of the whole buffer. Padding is zero.
  int64_t elements = 0;
};

// A tensor as a checkpoint has it, and one tensor-parallel rank's part of it.
struct ShardedTensor {
  Box whole() const { return {0, shape.front(), 0, shape.size() > 1 ? shape.back() : 1}; }

  std::string name;
  std::vector<int64_t> shape;
  // In the whole buffer of its block, whose index is `slice.buffer`.
  Slice slice;
  // So many consecutive ranks of a tensor-parallel group have the same part. What each finds for
  // its gradient is only a term of the sum.
  int copies = 1;
};

struct WeightLayout {
  // `partition.tp` suits the model; see layout_check.h.
  explicit WeightLayout(ModelConfig model, Partition spread = {}, int mesh_rank = 0);

  // What this rank keeps of a block's whole buffer.
  int64_t HeldElements(size_t block) const {
    return blocks[block].elements / (partition.divided ? partition.replicas : 1);
  }
  int64_t HeldOffset(size_t block) const {
    return partition.divided ? HeldElements(block) * (rank / partition.tp) : 0;
  }
  // All that it keeps, by tensor. Offsets are into what it keeps of each block.
  std::vector<Slice> HeldSlices() const { return SlicesOfReplica(rank / partition.tp); }
  // The same for another rank with this one's tensor-parallel index.
  std::vector<Slice> SlicesOfReplica(int replica) const;

  size_t head_block() const { return blocks.size() - 1; }
  size_t unembedding_block() const { return config.tied_embeddings ? 0 : head_block(); }
  // The token of the first row of this rank's embedding and unembedding.
  int64_t first_token() const { return rank % partition.tp * local.vocabulary; }

  ModelConfig config;
  Partition partition;
  int rank;
  LocalSizes local;
  std::vector<BlockLayout> blocks;
  // In the order of their blocks.
  std::vector<ShardedTensor> tensors;
};

}  // namespace rankherd
