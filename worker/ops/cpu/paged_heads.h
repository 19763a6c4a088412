// This file is the CPU's paged attention kernel. It attends from one token to pages of the KV
// cache, and reads the pages in place.
#pragma once

#include <algorithm>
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
    for (int64_t head = 0; head < heads_.heads; ++head) {
      const float total = Exponentiate(ScoresOf(head), tokens);
      for (int64_t first = 0; first < dim(); first += kStrip * kLanes) Mix(head, first, 1 / total);
    }
  }

 private:
  // The number of vectors of a head's output that Mix() accumulates at once.
  static constexpr int64_t kStrip = kDim == 0 ? 1 : std::min<int64_t>(8, kDim / kLanes);

  int64_t dim() const { return kDim == 0 ? heads_.dim : kDim; }

  float* ScoresOf(int64_t head) const {
    return heads_.scratch + head * (heads_.page_count * heads_.page_tokens + kWidestVector);
  }

  const T* Page(const void* cache, int64_t index) const {
    return static_cast<const T*>(cache) + heads_.starts[index] * dim();
  }

  void Fetch(const T* token) const {
    for (int64_t i = 0; i < dim(); i += 64 / int64_t{sizeof(T)})
      __builtin_prefetch(token + i, /*write=*/0, /*locality=*/2);
  }

  // Writes each head's attention scores contiguously to the scratch memory, and returns the number
  // of tokens. Meanwhile it prefetches each page's values and the next page's keys.
  int64_t ComputeLogits() const {
    const float scale = 1 / std::sqrt(static_cast<float>(dim()));
    int64_t tokens = 0;
    for (int64_t page = 0; page < heads_.page_count; ++page) {
      const T* keys = Page(heads_.keys, page);
      const T* values = Page(heads_.values, page);
      const T* next_keys = Page(heads_.keys, std::min(page + 1, heads_.page_count - 1));
      ForVectors(heads_.lengths[page], [&](int64_t first, int64_t count) {
        for (int64_t head = 0; head < heads_.heads; ++head) {
          for (int64_t token = first + head; token < first + count; token += heads_.heads) {
            Fetch(values + token * dim());
            Fetch(next_keys + token * dim());
          }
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

  void Mix(int64_t head, int64_t first, float scale) const {
    const int64_t lanes = kDim == 0 ? std::min(kLanes, dim() - first) : kLanes;
    const float* weight = ScoresOf(head);
    std::array<Vector, kStrip> sums = {};
    for (int64_t page = 0; page < heads_.page_count; ++page) {
      const T* value = Page(heads_.values, page) + first;
      for (int64_t token = 0; token < heads_.lengths[page]; ++token, ++weight, value += dim()) {
        for (int64_t i = 0; i < kStrip; ++i) sums[i] += *weight * Load(value + i * kLanes, lanes);
      }
    }
    for (int64_t i = 0; i < kStrip; ++i)
      Write<T>(heads_.out, head * dim() + first + i * kLanes, lanes, sums[i] * scale);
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
