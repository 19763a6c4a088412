// This file says which weights a rank holds, where they lie in its memory, and what Hugging Face
// calls them.
//
// A model is a list of blocks: those of any vision tower, the embedding, each layer, and the head.
// A MoE layer's experts are a separate block. Blocks of constants and of LoRA adapters follow the
// head. A rank's part of a block is one flat buffer, like FSDP's flat parameter, and it is the unit
// of all-gather, gradient reduction and optimizer work. Pipeline stages split the list of blocks.
// Megatron-style tensor parallelism, or expert parallelism, decides what is in a rank's buffer.
// ZeRO then cuts that buffer into equal shards, one for each replica.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "models/model_config.h"
#include "sharding/mesh.h"
#include "sharding/slice.h"

namespace rankherd {

enum class Param : uint8_t {
  kEmbedding,
  kAttentionNorm,
  kAttentionNormBias,
  // The fused input projections of attention, or of a gated delta net.
  kQkv,
  kQkvBias,
  kQueryNorm,
  kKeyNorm,
  kAttentionOutput,
  kAttentionOutputBias,
  // A gated delta net's causal convolution, its A_log followed by its dt_bias, and its output norm.
  kConvolution,
  kDecay,
  kGatedNorm,
  kNormAfterMixer,
  kMlpNorm,
  kMlpNormBias,
  kRouter,
  kRouterBias,
  // The fused gate and up projections, or only the up projection in an MLP without a gate. In an
  // experts block, this and kDown stack the experts' matrices along the rows.
  kGateUp,
  kGateUpBias,
  kDown,
  kDownBias,
  kSharedGateUp,
  kSharedDown,
  kSharedGate,
  kNormAfterMlp,
  kFinalNorm,
  // The LM head. It is absent if the model ties it to kEmbedding.
  kUnembedding,
  // The value or score head, which takes the place of the LM head.
  kScore,
  kScoreBias,
  kPatches,
  kPatchesBias,
  kPositionTable,
  // The factors of the LoRA adapters start here. See FactorsOf().
  kFirstFactor,
};

// These parameters can have an adapter.
inline constexpr std::array kAdaptable = {
    Param::kQkv,          Param::kAttentionOutput, Param::kGateUp,    Param::kDown,
    Param::kSharedGateUp, Param::kSharedDown,      Param::kSharedGate};
inline constexpr size_t kParamCount =
    static_cast<size_t>(Param::kFirstFactor) + 2 * kAdaptable.size();

// Returns the factors A and B of the adapter of `weight`, which must be in kAdaptable.
std::pair<Param, Param> FactorsOf(Param weight);

// Every parameter and every ZeRO shard starts at a multiple of this many elements, because matmul
// kernels are fastest on operands that are aligned to at least a cache line.
inline constexpr int64_t kAlignment = 64;

struct BlockLayout {
  enum class Kind : uint8_t {
    kPatches,
    kVisionLayer,
    kMerger,
    kEmbedding,
    // A decoder layer's mixer, and also its MLP if the layer is dense.
    kLayer,
    // A MoE layer's experts, with their norm and the MoE router.
    kExperts,
    kHead,
  };

  // A Parameter is a row-major tensor that the model computes with, in the block's gathered buffer.
  // Projections of the same input, such as Q, K and V, are fused into one parameter.
  struct Parameter {
    Param id;
    int64_t offset;
    std::vector<int64_t> shape;
  };

  // Adapted describes the adapter of one parameter of the adapted block.
  struct Adapted {
    Param weight;
    double scale;
    // The first row and the number of rows of each adapted module in the fused parameter. This is
    // empty for experts.
    std::vector<std::pair<int64_t, int64_t>> outputs = {};
  };

  bool in_tower() const { return kind < Kind::kEmbedding; }
  // A frozen layer of the decoder still passes a gradient back, to the adapters before it.
  bool needs_backward() const { return !frozen || kind > Kind::kEmbedding; }

  Kind kind;
  // The block's name, such as "embedding", "layer.7", "layer.7.experts" or "vision.layer.7".
  std::string name;
  // The index of the block's layer. For a merger, it is 0 for the final merger, and counts from 1
  // for the DeepStack mergers.
  int64_t index = 0;
  // `ways` consecutive ranks split the block by tensor or expert parallelism. `replicas` is the
  // number of such groups in a pipeline stage, each of which computes with a full copy.
  int ways = 1;
  int replicas = 1;
  // The pipeline stage that runs the block.
  int stage = 0;
  // Whether this block's output is the output of the decoder's layer `index`.
  bool ends_layer = false;
  bool frozen = false;
  // A block of adapters or of constants has the kind and the stage of the block that it serves.
  // Constants are frozen, stay in fp32 whatever the model computes in, and are never sharded.
  bool is_adapter = false;
  bool is_constant = false;
  std::vector<Adapted> adapted = {};
  // The indices of the blocks that hold this block's adapters and its constants, if it has any.
  std::optional<size_t> adapters = {};
  std::optional<size_t> constants = {};
  std::vector<Parameter> parameters = {};
  // The size of the block's buffer before ZeRO sharding. It includes padding, which is zero.
  int64_t elements = 0;
};

// A ShardedTensor is a tensor with its Hugging Face name and shape, and this rank's part of it.
struct ShardedTensor {
  // Fused describes a tensor of the files whose rows are several ShardedTensors, which ranks split
  // one by one. An example is a matrix that holds Q, K and V.
  struct Fused {
    std::string name;
    std::vector<int64_t> shape;
    int64_t first_row;
  };

  Box whole() const;

  std::string name;
  std::vector<int64_t> shape;
  // This rank's part, located in its block's gathered buffer. `slice.buffer` is the block's index.
  Slice slice;
  // The number of consecutive ranks in the block's TP or EP group that hold this same part. Each of
  // them computes only a partial gradient, and the partial gradients must be summed.
  int copies = 1;
  // The indices of the tensors A and B of this tensor's adapter, if it has one.
  std::optional<std::pair<int, int>> factors = {};
  // Stacked experts have the shape [experts, rows, columns]. As a matrix, they have experts * rows
  // rows.
  bool is_experts = false;
  // If this is set, `name` ends with the tensor's range of rows, such as "[0:4096]".
  std::optional<Fused> fused = {};
};

// A WeightLayout describes one rank's weights. `blocks` and `tensors` list the whole model, even if
// the rank's pipeline stage holds only part of it.
struct WeightLayout {
  // `spread` must be valid for the model; see job/checks/layout_check.h.
  explicit WeightLayout(ModelConfig model, Partition spread = {}, int mesh_rank = 0);

  int stage() const { return rank / partition.stage_ranks(); }
  bool is_last_stage() const { return stage() == partition.pp - 1; }
  // Returns whether `block` is the last pipeline stage's copy of a tied embedding. The copy is kept
  // equal to the first stage's, which is the one that is saved and synced.
  bool IsTiedCopy(size_t block) const {
    return block == unembedding_block() && is_last_stage() && blocks[block].stage != stage();
  }
  bool Holds(size_t block) const {
    if (partition.only_trained && blocks[block].frozen) return false;
    return blocks[block].stage == stage() || IsTiedCopy(block);
  }
  bool Divides(size_t block) const {
    return partition.divided && blocks[block].replicas > 1 && !blocks[block].is_constant &&
           !(partition.whole_adapters && blocks[block].is_adapter);
  }
  // Returns the block that gets the gradient when `block` is computed: itself, its adapters or
  // none.
  std::optional<size_t> TrainedWith(size_t block) const {
    return blocks[block].frozen ? blocks[block].adapters : block;
  }
  bool IsFrozen(int tensor) const { return blocks[tensors[tensor].slice.buffer].frozen; }
  // These two split `tensors` into those of the model's own files, and those of its adapters.
  std::span<const ShardedTensor> model_tensors() const {
    return std::span(tensors).first(model_tensors_);
  }
  std::span<const ShardedTensor> adapter_tensors() const {
    return std::span(tensors).subspan(model_tensors_);
  }
  int ReplicaOf(size_t block, int mesh_rank) const {
    return mesh_rank % partition.stage_ranks() / blocks[block].ways;
  }

  // Returns the number of elements that this rank stores of a block: all of its buffer, one ZeRO
  // shard, or none.
  int64_t HeldElements(size_t block) const {
    if (!Holds(block)) return 0;
    return blocks[block].elements / (Divides(block) ? blocks[block].replicas : 1);
  }
  int64_t HeldOffset(size_t block) const { return OffsetOf(block, rank); }
  // Returns all slices that this rank stores, sorted by tensor. Their offsets count from the start
  // of what the rank stores of each block.
  std::vector<Slice> HeldSlices() const { return SlicesOf(rank); }
  // Returns the slices that `mesh_rank` stores. That rank must be in the same stage as this one,
  // and have the same buffers before ZeRO sharding.
  std::vector<Slice> SlicesOf(int mesh_rank) const;

  size_t head_block() const { return head_block_; }
  size_t unembedding_block() const {
    return config.tied_embeddings ? embedding_block : head_block();
  }
  // Returns the token id of the first row in this rank's part of the vocabulary-parallel embedding
  // and LM head.
  int64_t first_token() const { return rank % partition.tp * local_vocabulary; }

  ModelConfig config;
  Partition partition;
  int rank;
  // The number of tokens in each rank's part of the vocabulary, which is padded with zeros.
  int64_t local_vocabulary;
  std::vector<BlockLayout> blocks;
  // The model's tensors, in the order of their blocks.
  std::vector<ShardedTensor> tensors;
  // The index of the embedding's block. The blocks before it belong to the vision tower.
  size_t embedding_block = 0;
  // The indices of the blocks that this rank's pipeline stage runs, in forward order.
  std::vector<size_t> path;
  // The names by which a job can give adapters to the layers' matrices, such as "q_proj".
  std::set<std::string> lora_targets;

 private:
  int64_t OffsetOf(size_t block, int mesh_rank) const {
    return Divides(block) ? HeldElements(block) * ReplicaOf(block, mesh_rank) : 0;
  }

  size_t head_block_ = 0;
  size_t model_tensors_ = 0;
};

}  // namespace rankherd
