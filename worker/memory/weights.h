// What one rank holds of a model's weights.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "collectives/torch.h"
#include "models/layout/weight_layout.h"

namespace rankherd {

// One block's parameters. Those that the model lacks are undefined tensors.
class BlockParams {
 public:
  // Views of the block's whole buffer, each of which is a leaf of its own to autograd.
  BlockParams(const BlockLayout& layout, const at::Tensor& buffer);

  const at::Tensor& operator[](Param id) const { return tensors_[static_cast<size_t>(id)]; }

  // For the block that WeightLayout::unembedding_block() names: [vocabulary, hidden].
  const at::Tensor& Unembedding() const {
    return (*this)[(*this)[Param::kEmbedding].defined() ? Param::kEmbedding : Param::kUnembedding];
  }

 private:
  std::array<at::Tensor, static_cast<size_t>(Param::kCount)> tensors_;
};

// [rows, columns], sharing the buffer's memory.
at::Tensor ViewOf(std::span<const at::Tensor> buffers, const Slice& slice);

// These two work on a whole buffer's storage, and so on every view of it. Its values are lost.
void FreeMemoryOf(const at::Tensor& buffer);
void GiveMemoryTo(const at::Tensor& buffer);

// Flat buffers in a model's layout: its weights, or anything else with a value for each weight.
struct Weights {
  static Weights Zeros(WeightLayout layout, at::TensorOptions options);

  // This rank's part of these buffers under `partition`, which is theirs or divides them.
  Weights ViewAs(const Partition& partition) const;

  // Unless they are divided, in which case BlockFetcher gathers them.
  BlockParams Block(size_t index) const { return {layout->blocks[index], blocks[index]}; }
  at::TensorOptions options() const { return blocks.front().options(); }

  std::shared_ptr<const WeightLayout> layout;
  // Those that the layout does not hold are empty.
  std::vector<at::Tensor> blocks;
  // The count of updates applied, or -1 while the buffers hold no version whole.
  int64_t version = -1;
};

}  // namespace rankherd
