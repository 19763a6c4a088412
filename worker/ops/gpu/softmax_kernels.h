// This file has the GPU kernels of the LM head in training. Each block takes one row of logits, and
// reads it once.
#pragma once

#include "worker/ops/gpu/block.h"

namespace rankherd::gpu {

// This is below every logit, including that of the vocabulary's padding. It is finite, because 0
// times infinity is NaN.
inline constexpr float kBelowAnyLogit = -2e30F;

// Returns a pack of a row's logits. Positions beyond the row's end get no probability.
RH_DEVICE Pack LoadLogits(const Array& logits, int row, int column) {
  Pack pack = logits.Load(row, 0, column);
  RH_UNROLL
  for (int i = 1; i < kPack; ++i) pack[i] = column + i < logits.width ? pack[i] : kBelowAnyLogit;
  return pack;
}

RH_DEVICE float PeakOf(const Pack& pack, float peak) {
  RH_UNROLL
  for (int i = 0; i < kPack; ++i) peak = fmaxf(peak, pack[i]);
  return peak;
}

// Writes a row's largest logit, log-sum-exp, entropy and target log-prob, as ops/softmax.h defines
// them.
struct SoftmaxForward {
  // These are the sums of e^s and of s * e^s, where s is a logit minus `peak`.
  struct Sums {
    RH_DEVICE void RaisePeak(float higher) {
      const float kept = expf(peak - higher);
      weighted = kept * (weighted + mass * (peak - higher));
      mass *= kept;
      peak = higher;
    }

    float peak = kBelowAnyLogit;
    float mass = 0;
    float weighted = 0;
  };

  template <class Thread>
  RH_DEVICE void Run(const Thread& thread) const {
    const int row = thread.block;
    Sums own;
    ForColumns(thread, logits.width, [&](int column) {
      const Pack pack = LoadLogits(logits, row, column);
      own.RaisePeak(PeakOf(pack, own.peak));
      const Pack shifted = Map([&](float x) { return x - own.peak; }, pack);
      const Pack weights = Map([](float s) { return expf(s); }, shifted);
      own.mass += Dot(weights, {1, 1, 1, 1, 1, 1, 1, 1});
      own.weighted += Dot(weights, shifted);
    });
    own.RaisePeak(ReduceBlock(thread, own.peak, Larger()));
    const double mass = ReduceBlock(thread, double{own.mass});
    const double weighted = ReduceBlock(thread, double{own.weighted});
    if (thread.index > 0) return;
    const double lse = log(mass);
    const float target = logits.Get(row, 0, static_cast<int>(targets[row]));
    summary.Store(row, 0, 0,
                  {own.peak, static_cast<float>(lse), static_cast<float>(lse - weighted / mass),
                   static_cast<float>(target - own.peak - lse)});
  }

  Array logits;
  List<int64_t> targets;
  Array summary;
};

// Writes the gradient of the logits, as ops/softmax.h defines it. `out` may be `logits`.
struct SoftmaxBackward {
  template <class Thread>
  RH_DEVICE void Run(const Thread& thread) const {
    const int row = thread.block;
    const float peak = summary.Get(row, 0, 0);
    const float lse = summary.Get(row, 0, 1);
    const Pack factor = factors.Load(row, 0, 0);
    const auto target = static_cast<int>(targets[row]);
    ForColumns(thread, logits.width, [&](int column) {
      Pack pack = logits.Load(row, 0, column);
      RH_UNROLL
      for (int i = 0; i < kPack; ++i) {
        const float logprob = pack[i] - peak - lse;
        pack[i] = expf(logprob) * (factor[0] + factor[1] * logprob) +
                  (column + i == target ? factor[2] : 0);
      }
      out.Store(row, 0, column, pack);
    });
  }

  Array logits;
  List<int64_t> targets;
  Array summary;
  Array factors;
  Array out;
};

}  // namespace rankherd::gpu
