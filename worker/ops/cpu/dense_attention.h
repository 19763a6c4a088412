// This file is the CPU's fp32 attention kernel for training and prefill. It packs the keys and
// values once, and then takes a block of queries at a time, so its memory is linear in the length.
#pragma once

#include <cmath>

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
    ForBlocks([&](int64_t first, int64_t rows, int64_t seen) {
      ToScores(head_.query, first, rows, keys, seen, scores);
      for (int64_t row = 0; row < rows; ++row) {
        float* own = scores + row * stride_;
        const int64_t visible = Visible(first + row);
        const float peak = Peak(own, visible);
        const float total = ToWeights(own, visible, seen, peak, 0);
        ForVectors(seen, [&](int64_t i, int64_t /*count*/) {
          Store(own + i, Load(own + i) * (1 / total));
        });
        *head_.lse.Row(first + row) = peak * scale_ + std::log(total);
      }
      MultiplyPacked({scores, stride_, values, head_.output.Row(first), head_.output.stride, rows,
                      head_.dim, seen, false},
                     head_.keys);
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
    ForBlocks([&](int64_t first, int64_t rows, int64_t seen) {
      ToScores(head_.query, first, rows, keys, seen, probs);
      ToScores(head_.of_output, first, rows, values, seen, of_scores);
      const std::array<float, kAttentionRows> means = MeansOf(first, rows);
      for (int64_t row = 0; row < rows; ++row)
        RowBackward(first + row, seen, means[row], probs + row * stride_,
                    of_scores + row * stride_);
      MultiplyPacked({of_scores, stride_, key_rows, head_.of_query.Row(first),
                      head_.of_query.stride, rows, head_.dim, seen, false},
                     head_.keys);
      const auto add_to_keys = [&](const Rows& sum, const float* weights, const Rows& terms) {
        PackPanels({terms.Row(first), terms.stride, false}, rows, head_.dim, panels);
        MultiplyPacked<true>(
            {weights, stride_, panels, sum.data, sum.stride, seen, head_.dim, rows, true}, rows);
      };
      add_to_keys(head_.of_key, of_scores, head_.query);
      add_to_keys(head_.of_value, probs, head_.of_output);
    });
  }

 private:
  using Rows = AttentionHead::Rows;

  float* Take(int64_t floats) { return std::exchange(free_, free_ + floats); }
  int64_t Visible(int64_t query) const { return head_.causal ? query + 1 : head_.keys; }

  const float* Packed(const Rows& x, bool transposed, int64_t count) {
    float* panels = Take(AttentionHead::Padded(count) * AttentionHead::Padded(head_.dim));
    PackPanels({x.data, x.stride, transposed}, transposed ? head_.dim : count,
               transposed ? count : head_.dim, panels);
    return panels;
  }

  // Calls `visit` with each block's first query, its number of queries, and the keys that it sees.
  template <class Visitor>
  void ForBlocks(Visitor visit) const {
    // Smaller blocks compute fewer of the scores that a causal mask hides.
    const int64_t most =
        head_.causal && head_.queries < 4 * kAttentionRows ? kAttentionRows / 2 : kAttentionRows;
    for (int64_t first = 0; first < head_.queries; first += most) {
      const int64_t rows = std::min(most, head_.queries - first);
      visit(first, rows, Visible(first + rows - 1));
    }
  }

  // The scores of the last panel's padding are written too, so that whole vectors can be read.
  void ToScores(const Rows& x, int64_t first, int64_t rows, const float* panels, int64_t seen,
                float* scores) const {
    const int64_t columns = (seen + kPanel - 1) / kPanel * kPanel;
    MultiplyPacked(
        {x.Row(first), x.stride, panels, scores, stride_, rows, columns, head_.dim, false},
        head_.dim);
  }

  // Replaces each visible score by exp((score - peak) * scale - lse), and the others by 0. Returns
  // their sum.
  float ToWeights(float* scores, int64_t visible, int64_t seen, float peak, float lse) const {
    Vector total = {};
    ForVectors(visible, [&](int64_t i, int64_t count) {
      const Vector weights = Filled(Exp((Load(scores + i) - peak) * scale_ - lse), count, 0);
      Store(scores + i, weights);
      total += weights;
    });
    std::fill(scores + visible, scores + seen, 0.0F);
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
  void RowBackward(int64_t query, int64_t seen, float mean, float* probs, float* gradient) const {
    ToWeights(probs, Visible(query), seen, 0, *head_.lse.Row(query));
    ForVectors(seen, [&](int64_t i, int64_t /*count*/) {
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
