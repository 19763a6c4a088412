// This file is the CPU's fp32 attention kernel for training and prefill. It packs the keys and
// values once, and then takes a block of queries at a time, so its memory is linear in the length.
#pragma once

#include <cmath>
#include <utility>

#include "worker/ops/cpu/row_kernels.h"
#include "worker/ops/cpu/tiles.h"

namespace rankherd::RANKHERD_ISA {

class HeadAttender {
 public:
  explicit HeadAttender(const AttentionHead& head)
      : head_(head),
        scale_(1 / std::sqrt(static_cast<float>(head.dim))),
        stride_(AttentionHead::Padded(head.keys) + kWidestVector),
        free_(head.scratch) {}

  void Forward() {
    const float* keys = Packed(head_.key, /*transposed=*/true, head_.keys);
    const float* values = Packed(head_.value, /*transposed=*/false, head_.keys);
    float* scores = Take(kAttentionRows * stride_);
    ForBlocks([&](const Block& block) {
      ToScores(head_.query, block, keys, scores);
      for (int64_t row = 0; row < block.rows; ++row) {
        float* own = scores + row * stride_;
        const auto [from, to] = Visible(block, row);
        const float peak = Peak(own + from, to - from);
        const float total = ToWeights(own, block, row, peak, 0);
        ForVectors(block.keys, [&](int64_t i, int64_t /*count*/) {
          Store(own + i, Load(own + i) * (1 / total));
        });
        *head_.lse.Row(block.first + row) = peak * scale_ + std::log(total);
      }
      MixRows(scores, block, values, head_.output);
    });
  }

  void Backward() {
    const float* keys = Packed(head_.key, /*transposed=*/true, head_.keys);
    const float* values = Packed(head_.value, /*transposed=*/true, head_.keys);
    const float* key_rows = Packed(head_.key, /*transposed=*/false, head_.keys);
    float* probs = Take(kAttentionRows * stride_);
    float* of_scores = Take(kAttentionRows * stride_);
    float* panels = Take(kAttentionRows * AttentionHead::Padded(head_.dim));
    for (int64_t key = 0; key < head_.keys; ++key) {
      std::fill_n(head_.of_key.Row(key), head_.dim, 0.0F);
      std::fill_n(head_.of_value.Row(key), head_.dim, 0.0F);
    }
    ForBlocks([&](const Block& block) {
      ToScores(head_.query, block, keys, probs);
      ToScores(head_.of_output, block, values, of_scores);
      const std::array<float, kAttentionRows> means = MeansOf(block.first, block.rows);
      for (int64_t row = 0; row < block.rows; ++row)
        RowBackward(block, row, means[row], probs + row * stride_, of_scores + row * stride_);
      MixRows(of_scores, block, key_rows, head_.of_query);
      const auto add_to_keys = [&](const Rows& sum, const float* weights, const Rows& terms) {
        PackPanels({terms.Row(block.first), terms.stride, false}, block.rows, head_.dim, panels);
        MultiplyPacked<true>({weights, stride_, panels, sum.Row(block.first_key), sum.stride,
                              block.keys, head_.dim, block.rows, true},
                             block.rows);
      };
      add_to_keys(head_.of_key, of_scores, head_.query);
      add_to_keys(head_.of_value, probs, head_.of_output);
    });
  }

 private:
  using Rows = AttentionHead::Rows;

  // A Block is some consecutive queries, and the keys that they see. Those start with a panel.
  struct Block {
    int64_t first;
    int64_t rows;
    int64_t first_key;
    int64_t keys;
  };

  float* Take(int64_t floats) { return std::exchange(free_, free_ + floats); }

  // Returns the range of the block's keys that one of its rows sees.
  std::pair<int64_t, int64_t> Visible(const Block& block, int64_t row) const {
    if (!head_.causal) return {0, head_.keys};
    const int64_t end = head_.keys - head_.queries + block.first + row + 1;
    return {std::max<int64_t>(0, end - head_.window) - block.first_key, end - block.first_key};
  }

  const float* Packed(const Rows& x, bool transposed, int64_t count) {
    float* panels = Take(AttentionHead::Padded(count) * AttentionHead::Padded(head_.dim));
    PackPanels({x.data, x.stride, transposed}, transposed ? head_.dim : count,
               transposed ? count : head_.dim, panels);
    return panels;
  }

  template <class Visitor>
  void ForBlocks(Visitor visit) const {
    // Smaller blocks compute fewer of the scores that a causal mask hides.
    const int64_t most =
        head_.causal && head_.queries < 4 * kAttentionRows ? kAttentionRows / 2 : kAttentionRows;
    for (int64_t first = 0; first < head_.queries; first += most) {
      Block block = {first, std::min(most, head_.queries - first), 0, 0};
      block.first_key = Visible(block, 0).first / kPanel * kPanel;
      block.keys = Visible(block, block.rows - 1).second;
      visit(block);
    }
  }

  // The scores of the last panel's padding are written too, so that whole vectors can be read.
  void ToScores(const Rows& x, const Block& block, const float* panels, float* scores) const {
    const int64_t columns = (block.keys + kPanel - 1) / kPanel * kPanel;
    MultiplyPacked({x.Row(block.first), x.stride, panels + block.first_key * head_.dim, scores,
                    stride_, block.rows, columns, head_.dim, false},
                   head_.dim);
  }

  // Sets the block's rows of `out` to the sums of the packed keys or values, with `weights`.
  void MixRows(const float* weights, const Block& block, const float* panels,
               const Rows& out) const {
    MultiplyPacked({weights, stride_, panels + block.first_key * kPanel, out.Row(block.first),
                    out.stride, block.rows, head_.dim, block.keys, false},
                   head_.keys);
  }

  // Replaces each visible score by exp((score - peak) * scale - lse), and the others by 0. Returns
  // their sum.
  float ToWeights(float* scores, const Block& block, int64_t row, float peak, float lse) const {
    const auto [from, to] = Visible(block, row);
    float* visible = scores + from;
    Vector total = {};
    ForVectors(to - from, [&](int64_t i, int64_t count) {
      const Vector weights = Filled(Exp((Load(visible + i) - peak) * scale_ - lse), count, 0);
      Store(visible + i, weights);
      total += weights;
    });
    std::fill(scores, visible, 0.0F);
    std::fill(scores + to, scores + block.keys, 0.0F);
    return Sum(total);
  }

  // Returns each query's output times its gradient. The terms are summed in a tile's order, so that
  // a query with a single key gets a gradient of exactly 0.
  std::array<float, kAttentionRows> MeansOf(int64_t first, int64_t rows) const {
    std::array<float, kAttentionRows> means = {};
    for (int64_t i = 0; i < head_.dim; ++i) {
      for (int64_t row = 0; row < rows; ++row) {
        means[row] = __builtin_fmaf(head_.of_output.Row(first + row)[i],
                                    head_.output.Row(first + row)[i], means[row]);
      }
    }
    return means;
  }

  // Turns one query's scores into probabilities, and the gradient of those into that of the scores.
  void RowBackward(const Block& block, int64_t row, float mean, float* probs,
                   float* gradient) const {
    ToWeights(probs, block, row, 0, *head_.lse.Row(block.first + row));
    ForVectors(block.keys, [&](int64_t i, int64_t /*count*/) {
      Store(gradient + i, Load(probs + i) * (Load(gradient + i) - mean) * scale_);
    });
  }

  const AttentionHead head_;
  const float scale_;
  // The distance between rows of scores.
  const int64_t stride_;
  float* free_;
};

inline void AttendForward(const AttentionHead& head) { HeadAttender(head).Forward(); }
inline void AttendBackward(const AttentionHead& head) { HeadAttender(head).Backward(); }

}  // namespace rankherd::RANKHERD_ISA
