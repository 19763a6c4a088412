// This file is the CPU's paged attention kernel. It attends from one token to pages of the KV
// cache, and reads the pages in place.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "worker/ops/cpu/kernels.h"
#include "worker/ops/cpu/row_kernels.h"
#include "worker/ops/cpu/simd.h"

namespace rankherd::RANKHERD_ISA {

// If `kDim` is not 0, it is the head size, and the loops over a head are unrolled for that size.
template <class T, int64_t kDim>
class PageReader {
 public:
  explicit PageReader(const PagedHeads& heads) : heads_(heads) {}

  void Run() const {
    const int64_t tokens = ComputeLogits();
    // AVX2 has registers for the sums of three heads. Four are split evenly.
    int64_t head = 0;
    for (; heads_.heads - head == 3 || heads_.heads - head > 4; head += 3) Mix<3>(head, tokens);
    for (; heads_.heads - head >= 2; head += 2) Mix<2>(head, tokens);
    if (head < heads_.heads) Mix<1>(head, tokens);
  }

 private:
  int64_t dim() const { return kDim == 0 ? heads_.dim : kDim; }

  float* ScoresOf(int64_t head) const {
    return heads_.scratch + head * (heads_.page_count * heads_.page_tokens + kWidestVector);
  }

  const T* Page(const void* cache, int64_t index) const {
    return static_cast<const T*>(cache) + heads_.starts[index] * dim();
  }

  static void Fetch(const T* data, int64_t count) {
    for (int64_t i = 0; i < count; i += 64 / int64_t{sizeof(T)})
      __builtin_prefetch(data + i, /*write=*/0, /*locality=*/3);
  }

  // Writes each head's attention scores contiguously to the scratch memory, and returns the number
  // of tokens. Meanwhile it prefetches the page that is read next.
  int64_t ComputeLogits() const {
    const float scale = 1 / std::sqrt(static_cast<float>(dim()));
    int64_t tokens = 0;
    for (int64_t page = 0; page < heads_.page_count; ++page) {
      const T* keys = Page(heads_.keys, page);
      const T* next =
          page + 1 < heads_.page_count ? Page(heads_.keys, page + 1) : Page(heads_.values, 0);
      ForVectors(heads_.lengths[page], [&](int64_t first, int64_t count) {
        for (int64_t head = 0; head < heads_.heads; ++head) {
          for (int64_t token = first + head; token < first + count; token += heads_.heads)
            Fetch(next + token * dim(), dim());
          Store(ScoresOf(head) + tokens, Dots(head, keys + first * dim(), count) * scale);
        }
        tokens += count;
      });
    }
    return tokens;
  }

  Vector Dots(int64_t head, const T* keys, int64_t count) const {
    const T* query = static_cast<const T*>(heads_.queries) + head * dim();
    Square terms;
#pragma GCC unroll 16
    for (int64_t token = 0; token < kLanes; ++token) {
      const T* key = keys + std::min(token, count - 1) * dim();
      Vector sum = {};
      ForVectors(dim(),
                 [&](int64_t i, int64_t n) { sum += Load(query + i, n) * Load(key + i, n); });
      terms[token] = sum;
    }
    return SumEach(terms);
  }

  // Replaces each score by exp(score - largest score), and returns the sum of the results.
  static float Exponentiate(float* scores, int64_t tokens) {
    const float peak = Peak(scores, tokens);
    Store(scores + tokens, Vector{} - INFINITY);
    Vector total = {};
    for (int64_t i = 0; i < tokens; i += kLanes) {
      const Vector weights = Exp(Load(scores + i) - peak);
      Store(scores + i, weights);
      total += weights;
    }
    return Sum(total);
  }

  // Writes the outputs of `kHeads` heads, which share each load of a value. Meanwhile it
  // prefetches the next page, so that the memory is as busy here as in ComputeLogits().
  template <int64_t kHeads>
  void Mix(int64_t first_head, int64_t tokens) const {
    // The number of vectors of each head's output that are accumulated at once.
    constexpr int64_t kStrip =
        kDim == 0 ? 1 : std::min<int64_t>(kHeads == 1 ? 8 : 4, kDim / kLanes);
    std::array<float, kHeads> totals;
    for (int64_t head = 0; head < kHeads; ++head)
      totals[head] = Exponentiate(ScoresOf(first_head + head), tokens);
    const int64_t stride = ScoresOf(1) - ScoresOf(0);
    for (int64_t first = 0; first < dim(); first += kStrip * kLanes) {
      const int64_t lanes = kDim == 0 ? std::min(kLanes, dim() - first) : kLanes;
      const float* weight = ScoresOf(first_head);
      std::array<std::array<Vector, kStrip>, kHeads> sums = {};
      for (int64_t page = 0; page < heads_.page_count; ++page) {
        const T* values = Page(heads_.values, page) + first;
        const T* next = Page(heads_.values, std::min(page + 1, heads_.page_count - 1)) + first;
        for (int64_t token = 0; token < heads_.lengths[page]; ++token, ++weight) {
          Fetch(next + token * dim(), kStrip * kLanes);
          for (int64_t i = 0; i < kStrip; ++i) {
            const Vector value = Load(values + token * dim() + i * kLanes, lanes);
            for (int64_t head = 0; head < kHeads; ++head)
              sums[head][i] += weight[head * stride] * value;
          }
        }
      }
      for (int64_t head = 0; head < kHeads; ++head) {
        for (int64_t i = 0; i < kStrip; ++i) {
          Write<T>(heads_.out, (first_head + head) * dim() + first + i * kLanes, lanes,
                   sums[head][i] * (1 / totals[head]));
        }
      }
    }
  }

  const PagedHeads heads_;
};

template <class T>
void Attend(const PagedHeads& heads) {
  if (heads.dim == 64) return PageReader<T, 64>(heads).Run();
  if (heads.dim == 128) return PageReader<T, 128>(heads).Run();
  if (heads.dim == 256) return PageReader<T, 256>(heads).Run();
  PageReader<T, 0>(heads).Run();
}

}  // namespace rankherd::RANKHERD_ISA
