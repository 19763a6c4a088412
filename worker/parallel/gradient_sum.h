// A model's gradient in fp32, summed over micro-batches and over all ranks of a mesh.
#pragma once

#include <cstddef>
#include <deque>
#include <vector>

#include "worker/memory/weights.h"
#include "worker/parallel/device_mesh.h"

namespace rankherd {

// A block is a bucket: its sum over the replicas starts as soon as backward has left it.
//
//   ZeRO   backward adds to        the replicas               and each is left with
//   0      a whole gradient        all-reduce it once         the whole sum
//   1      a whole gradient        reduce-scatter it once     its shard of the sum
//   2, 3   a buffer for one block  reduce-scatter every time  its shard of the sum
class GradientSum {
 public:
  GradientSum(const ModelConfig& config, DeviceMesh mesh);

  // Starts from zero. Each block that this rank holds a gradient for will be closed this many
  // times.
  void Reset(int micro_batches);

  // Frees the sum's memory until the next Reset().
  void Release();

  // The block's whole buffer, to be added to.
  const at::Tensor& Open(size_t block);
  void Close(size_t block);

  // Completes the sum. On CUDA, settle the mesh before trusting it.
  void Finish();

  // Laid out as the optimizer's state is.
  Weights& sum() { return sum_; }

  // Of the whole model's gradient. It has the same bits on every rank.
  double Norm() const;

 private:
  struct Reducing {
    size_t block;
    // Undefined where the result arrives in place.
    at::Tensor shard;
    Pending done;
  };

  bool KeepsWhole(size_t block) const { return !kept_.layout->Divides(block); }
  void AwaitOldest();
  void SumCopies(size_t block) const;
  void SumTiedEmbedding() const;

  const DeviceMesh mesh_;
  // Laid out as gradients are. `sum_` lies within it.
  Weights kept_;
  Weights sum_;
  // By block, for those that are not kept whole, and only while they are open.
  std::vector<at::Tensor> open_;
  // By block, the slices of sum_ that other ranks of its ways have too.
  std::vector<std::vector<Slice>> copied_;
  std::vector<int> closings_left_;
  std::deque<Reducing> reducing_;
  bool released_ = false;
};

}  // namespace rankherd
