// This file defines the flat buffers in which one rank holds its part of a model's weights.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "collectives/torch.h"
#include "models/layout/weight_layout.h"
#include "worker/ops/low_rank.h"

namespace rankherd {

// BlockParams gives one block's parameters by name. A parameter that the model lacks is an
// undefined tensor.
class BlockParams {
 public:
  // Makes each parameter a view of `buffer`, which must be the block's whole, unsharded buffer.
  // Each view is a separate autograd leaf.
  BlockParams(const BlockLayout& layout, const at::Tensor& buffer) { Add(layout, buffer); }
  BlockParams() = default;

  // Adds the parameters of another block, which holds this block's adapters or its constants.
  void Add(const BlockLayout& layout, const at::Tensor& buffer);
  // Returns the adapter of `weight`, which is undefined if there is none.
  Adapter AdapterOf(Param weight) const;

  const at::Tensor& operator[](Param id) const { return tensors_[static_cast<size_t>(id)]; }

  // Returns the LM head's weight, [vocabulary, hidden], which is the embedding if the two are tied.
  // Call this only on the block that WeightLayout::unembedding_block() names.
  const at::Tensor& Unembedding() const {
    return (*this)[(*this)[Param::kEmbedding].defined() ? Param::kEmbedding : Param::kUnembedding];
  }

 private:
  std::array<at::Tensor, kParamCount> tensors_;
  std::span<const BlockLayout::Adapted> adapted_;
};

// Returns `slice` as a [rows, columns] view of its buffer.
at::Tensor ViewOf(std::span<const at::Tensor> buffers, const Slice& slice);

// These free and reallocate a buffer's storage in place, as FSDP does, so they affect every view of
// the buffer. Its values are lost.
void FreeStorage(const at::Tensor& buffer);
void AllocateStorage(const at::Tensor& buffer);

// Weights has one flat buffer for each block of a model. It holds the weights, or anything else
// with one value per weight, such as gradients or optimizer moments.
struct Weights {
  static Weights Zeros(WeightLayout layout, at::TensorOptions options);

  // Returns a view of this rank's part of the buffers under `partition`, which must be their own
  // partition or one that shards them further.
  Weights ViewAs(const Partition& partition) const;

  // Returns a view of the model as it is without its adapters.
  Weights WithoutAdapters() const;

  // Returns a block's parameters, constants and adapters. If ZeRO 3 shards the block, `whole` must
  // be its gathered buffer; see BlockFetcher.
  BlockParams Block(size_t index, const at::Tensor& whole) const;
  BlockParams Block(size_t index) const { return Block(index, blocks[index]); }
  at::TensorOptions options() const { return blocks.front().options(); }

  std::shared_ptr<const WeightLayout> layout;
  // The buffer of each block. It is empty for a block that this rank does not hold.
  std::vector<at::Tensor> blocks;
  // The number of updates applied, or -1 while the buffers do not hold one complete version.
  int64_t version = -1;
};

}  // namespace rankherd
