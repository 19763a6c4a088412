// GradientSum accumulates a model's gradient in fp32, over micro-batches and over all ranks of a
// mesh.
#pragma once

#include <cstddef>
#include <deque>
#include <vector>

#include "worker/memory/weights.h"
#include "worker/parallel/device_mesh.h"

namespace rankherd {

// Each block is one bucket, as in DDP: its reduction over the data-parallel replicas starts as soon
// as backward has finished with the block.
//
//   ZeRO   backward adds to        the replicas               and each is left with
//   0      a whole gradient        all-reduce it once         the whole sum
//   1      a whole gradient        reduce-scatter it once     its shard of the sum
//   2, 3   a buffer for one block  reduce-scatter every time  its shard of the sum
class GradientSum {
 public:
  GradientSum(const ModelConfig& config, DeviceMesh mesh);

  // Zeroes the gradient. The caller must then Close() each block that this rank has a gradient for,
  // once per micro-batch.
  void Reset(int micro_batches);

  // Works like Reset(), but goes on from the sum that Finish() has left.
  void Resume(int micro_batches);

  // Frees the sum's memory until the next Reset().
  void Release();

  // Open() returns a block's unsharded gradient buffer, for backward to add to. Close() says that
  // one micro-batch has finished with the block, and starts its reduction if that is due.
  const at::Tensor& Open(size_t block);
  void Close(size_t block);

  // Waits for the reductions, and sums the gradients of weights that several ranks share. On CUDA,
  // call DeviceMesh::Settle() before relying on the result.
  void Finish();

  // Returns the reduced gradient, which is sharded as the optimizer state is.
  Weights& sum() { return sum_; }

  // Returns the L2 norm of the whole model's gradient, which has the same bits on every rank. All
  // ranks must call this together.
  double Norm() const;

 private:
  struct Reducing {
    size_t block;
    // The output of a reduce-scatter. It is undefined for an all-reduce, which works in place.
    at::Tensor shard;
    Pending done;
  };

  bool KeepsWhole(size_t block) const { return !kept_.layout->Divides(block); }
  void AwaitOldest();
  void SumCopies(size_t block) const;
  void SumTiedEmbedding() const;

  const DeviceMesh mesh_;
  // `kept_` is the gradient's storage, which is sharded from ZeRO stage 2 on. `sum_` is a view of
  // it.
  Weights kept_;
  Weights sum_;
  // The temporary unsharded buffer of each open block. Only blocks that are sharded in `kept_` have
  // one.
  std::vector<at::Tensor> open_;
  // For each block, the slices of `sum_` that are replicated on other tensor-parallel or
  // expert-parallel ranks, such as norm weights.
  std::vector<std::vector<Slice>> copied_;
  std::vector<int> closings_left_;
  std::deque<Reducing> reducing_;
  bool released_ = false;
};

}  // namespace rankherd
