// This file is the GPU kernel that samples tokens. Each block takes one row of logits, with that
// row's own settings, and sorts nothing. ops/sampling.h gives the rules.
#pragma once

#include "worker/ops/draw_settings.h"
#include "worker/ops/gpu/softmax_kernels.h"

namespace rankherd::gpu {

// A token's weight is its probability divided by the largest one, and so lies in [0, 1].
template <class Thread>
class RowSampler {
 public:
  RH_DEVICE RowSampler(const Thread& thread, const Array& logits, double temperature)
      : thread_(thread), logits_(logits), coldness_(static_cast<float>(1 / temperature)) {
    float peak = kBelowAnyLogit;
    ForColumns(thread, logits.width, [&](int column) { peak = PeakOf(Logits(column), peak); });
    peak_ = ReduceBlock(thread, peak, Larger());
  }

  RH_DEVICE float LogWeight(float logit) const { return (logit - peak_) * coldness_; }

  RH_DEVICE int FirstLargest() const {
    int first = logits_.width - 1;
    ForColumns(thread_, logits_.width, [&](int column) {
      const Pack pack = Logits(column);
      RH_UNROLL
      for (int i = 0; i < kPack; ++i)
        first = pack[i] == peak_ && column + i < first ? column + i : first;
    });
    return static_cast<int>(-ReduceBlock(thread_, -static_cast<double>(first), Larger()));
  }

  // Returns the sum of the weights that are at least `least`. It is NaN if any weight is.
  RH_DEVICE double MassFrom(float least) const {
    float mass = 0;
    ForColumns(thread_, logits_.width, [&](int column) { mass += MassIn(column, least); });
    return ReduceBlock(thread_, double{mass});
  }

  // Returns the largest weight such that the tokens at or above it reach `goal`, in their number or
  // in their mass. Weights sort as their 30 bits do, and each pass finds three of those bits.
  RH_DEVICE float Threshold(double goal, bool counts) const {
    constexpr int kDigits = 8;
    uint32_t bits = 0;
    for (int shift = 27; shift >= 0; shift -= 3) {
      std::array<float, kDigits> sums = {};
      ForColumns(thread_, logits_.width, [&](int column) {
        const Pack weights = Weights(column);
        RH_UNROLL
        for (uint32_t digit = 1; digit < kDigits; ++digit) {
          const float least = FromBits(bits | digit << shift);
          RH_UNROLL
          for (int i = 0; i < kPack; ++i)
            sums[digit] += weights[i] < least ? 0 : counts ? 1 : weights[i];
        }
      });
      uint32_t found = 0;
      RH_UNROLL
      for (uint32_t digit = 1; digit < kDigits; ++digit) {
        if (ReduceBlock(thread_, double{sums[digit]}) >= goal) found = digit;
      }
      bits |= found << shift;
    }
    return FromBits(bits);
  }

  // Inverts the CDF of the weights from `least` on. Each round divides a range of packs among the
  // warps, and goes on in the part where `uniform` falls. The block needs at least two warps.
  RH_DEVICE int Draw(double uniform, float least) const {
    const int warps = thread_.count / kWarp;
    const int warp = thread_.index / kWarp;
    int first = 0;
    for (int packs = PacksIn(logits_.width); packs > 1;) {
      const int part = (packs + warps - 1) / warps;
      const int end = first + std::min(packs, (warp + 1) * part);
      float mass = 0;
      for (int pack = first + warp * part + thread_.index % kWarp; pack < end; pack += kWarp)
        mass += MassIn(pack * kPack, least);
      const double sum = ReduceLanes(thread_, double{mass});
      if (thread_.index % kWarp == 0) thread_.shared[warp] = sum;
      thread_.Sync();
      const int chosen = Pick(thread_.shared, warps, uniform);
      thread_.Sync();
      first += chosen * part;
      packs = std::min(part, packs - chosen * part);
    }
    const Pack weights = Kept(first * kPack, least);
    return first * kPack + Pick(weights.data(), kPack, uniform);
  }

 private:
  RH_DEVICE Pack Logits(int column) const { return LoadLogits(logits_, thread_.block, column); }
  RH_DEVICE Pack Weights(int column) const {
    return Map([&](float logit) { return expf(LogWeight(logit)); }, Logits(column));
  }
  RH_DEVICE Pack Kept(int column, float least) const {
    return Map([&](float weight) { return weight < least ? 0 : weight; }, Weights(column));
  }
  RH_DEVICE float MassIn(int column, float least) const {
    return Dot(Kept(column, least), {1, 1, 1, 1, 1, 1, 1, 1});
  }

  // Returns the item in which `uniform` falls, and replaces `uniform` by its place within that
  // item. No rounding can select an item without mass. If the masses are NaN, the result is 0.
  template <class T>
  static RH_DEVICE int Pick(const T* masses, int count, double& uniform) {
    double total = 0;
    for (int i = 0; i < count; ++i) total += masses[i];
    const double point = uniform * total;
    int chosen = 0;
    double before = 0;
    for (int i = 0; i < count; before += masses[i++]) {
      if (!(masses[i] > 0 && before <= point)) continue;
      chosen = i;
      uniform = (point - before) / masses[i];
    }
    return chosen;
  }

  const Thread& thread_;
  const Array& logits_;
  const float coldness_;
  float peak_;
};

// Writes each row's token and its log-prob to `out`.
struct Sample {
  template <class Thread>
  RH_DEVICE void Run(const Thread& thread) const {
    const DrawSettings own = settings[thread.block];
    const RowSampler<Thread> row(thread, logits, own.temperature);
    const double total = row.MassFrom(0);
    int token = 0;
    if (own.top_k == 1) {
      token = row.FirstLargest();
    } else {
      const bool has_top_k = own.top_k > 0 && own.top_k < logits.width;
      float least = has_top_k ? row.Threshold(own.top_k, /*counts=*/true) : 0;
      if (own.top_p < 1) {
        const double mass = has_top_k ? row.MassFrom(least) : total;
        least = fmaxf(least, row.Threshold(own.top_p * mass, /*counts=*/false));
      }
      token = row.Draw(own.uniform, fmaxf(least, static_cast<float>(own.min_p)));
    }
    if (thread.index > 0) return;
    out[2 * thread.block] = token;
    out[2 * thread.block + 1] = row.LogWeight(logits.Get(thread.block, 0, token)) - log(total);
  }

  Array logits;
  List<DrawSettings> settings;
  List<double> out;
};

}  // namespace rankherd::gpu
