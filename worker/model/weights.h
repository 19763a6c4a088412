// A model's weights on one device.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "collectives/torch.h"
#include "plan/model_config.h"
#include "plan/weight_layout.h"

namespace rankherd {

// One block's parameters. Those that the model lacks are undefined tensors.
class BlockParams {
 public:
  // Views of `buffer`, which has the block's layout.
  BlockParams(const BlockLayout& layout, const at::Tensor& buffer);

  const at::Tensor& operator[](Param id) const { return tensors_[static_cast<size_t>(id)]; }

 private:
  std::array<at::Tensor, static_cast<size_t>(Param::kCount)> tensors_;
};

// Shares the buffer's memory, and is a leaf of its own to autograd.
at::Tensor ViewOf(const at::Tensor& buffer, const Extent& extent);

// Flat buffers in a model's layout: its weights, or anything else with a value for each weight.
struct Weights {
  static Weights Zeros(const ModelConfig& config, at::TensorOptions options);

  BlockParams Block(size_t index) const { return {layout[index], blocks[index]}; }
  BlockParams Layer(int64_t layer) const { return Block(layer + 1); }
  BlockParams Head() const { return Block(blocks.size() - 1); }
  // [vocab, hidden]; with tied weights, both are the same memory.
  at::Tensor Embedding() const { return Block(0)[Param::kEmbedding]; }
  at::Tensor Unembedding() const {
    return config.tied_embeddings ? Embedding() : Head()[Param::kUnembedding];
  }
  at::TensorOptions options() const { return blocks.front().options(); }

  ModelConfig config;
  std::vector<BlockLayout> layout;
  std::vector<at::Tensor> blocks;
  // The count of updates applied, or -1 while the buffers hold no version whole.
  int64_t version = -1;
};

// An actor whose weights another actor in the same worker can use without a copy.
class WeightSource {
 public:
  virtual std::shared_ptr<const Weights> SharedWeights() const = 0;

 protected:
  ~WeightSource() = default;
};

}  // namespace rankherd
