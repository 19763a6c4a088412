// CachedContext relates the tokens of one pass of generation to the cache, in every layer.
//
// A pass has its rows first, and then its chunks. A row is one decoded token, and all that the
// device needs to know of the rows comes in tensors, so that a CUDA graph can be replayed on
// others. A chunk is a longer span, which is prefilled.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "worker/layers/sublayer.h"
#include "worker/ops/delta_scan.h"
#include "worker/ops/paged_attention.h"
#include "worker/rollout/chunk_attention.h"
#include "worker/rollout/kv_cache.h"
#include "worker/rollout/token_span.h"

namespace rankherd {

class CachedContext final : public PassContext {
 public:
  // These index the first of the tensors of DescribeRows(). The slots of each kind of cache follow.
  static constexpr int64_t kTokens = 0;
  static constexpr int64_t kPositions = 1;

  // Returns tensors on the host that describe `height` rows, of which those beyond `rows` only pad
  // the batch. `width_for` turns the width that a page table needs into the one that it gets.
  static std::vector<at::Tensor> DescribeRows(const KvCache& cache, std::span<const TokenSpan> rows,
                                              int64_t height, int64_t (*width_for)(int64_t));
  // Changes those tensors so that a pass leaves all recurrent states as they are.
  static void ProtectStates(const KvCache& cache, at::TensorList rows);

  // `rows` is the result of DescribeRows() on the device, or is empty if the pass has no row.
  CachedContext(const WeightLayout& layout, const KvCache& cache, std::vector<Rotation> rotations,
                at::TensorList rows, std::span<const TokenSpan> chunks);

  const Rotation& RotationOf(size_t rope) const override { return rotations_[rope]; }
  at::Tensor Attend(const BlockLayout& block, const AttentionSpec& spec,
                    const ProjectedHeads& heads) const override;
  at::Tensor Recur(const BlockLayout& block, const DeltaInputs& inputs) const override;
  void RecordExperts(const BlockLayout& block, const at::Tensor& experts) const override;

 private:
  // Pages has what the layers with one kind of pages share. `slots` is where each token is stored.
  struct Pages {
    at::Tensor slots;
    std::unique_ptr<PagedAttention> rows;
    std::unique_ptr<ChunkAttention> chunks;
  };

  void PrepareChunks(CacheKind kind, std::span<const TokenSpan> chunks);
  void PrepareScan(std::span<const TokenSpan> chunks);
  at::Device device() const { return rotations_.front().cos.device(); }

  const ModelConfig& config_;
  const KvCache& cache_;
  const std::vector<Rotation> rotations_;
  const int64_t rows_;
  // These are indexed by the kinds kFull and kWindow.
  std::array<Pages, 2> pages_;
  at::Tensor states_of_rows_;
  at::Tensor states_of_chunks_;
  std::unique_ptr<DeltaScan> scan_;
};

}  // namespace rankherd
