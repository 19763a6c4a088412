// This file has the GPU kernels of RMSNorm, SwiGLU and GeGLU. Their arrays have one head. The norm
// multiplies by its weight plus `offset`.
#pragma once

#include "worker/ops/gelu.h"
#include "worker/ops/gpu/block.h"

namespace rankherd::gpu {

// Each block normalizes one row of `x`, or of x + delta, which it then also writes to `sum`.
struct AddAndNorm {
  template <class Thread>
  RH_DEVICE void Run(const Thread& thread) const {
    const int row = thread.block;
    const auto input = [&](int column) {
      const Pack own = x.Load(row, 0, column);
      return delta.defined() ? x.Rounded(Add(own, delta.Load(row, 0, column))) : own;
    };
    float squares = 0;
    ForColumns(thread, x.width, [&](int column) {
      const Pack values = input(column);
      squares += Dot(values, values);
    });
    const float scale = 1 / sqrtf(ReduceBlock(thread, squares) / x.width + eps);
    ForColumns(thread, x.width, [&](int column) {
      const Pack values = input(column);
      if (delta.defined()) sum.Store(row, 0, column, values);
      out.Store(row, 0, column,
                Map([&](float v, float w) { return v * scale * w; }, values,
                    Add(weight.Load(0, 0, column), offset)));
    });
  }

  Array x;
  Array delta;
  Array weight;
  Array sum;
  Array out;
  float eps;
  float offset;
};

// Each block takes a band of rows. It writes their gradient, plus `residual` if that is defined, to
// `out`, and the band's term of the weight's gradient to a row of `bands`, if that is defined.
struct NormBackward {
  static constexpr int kBand = 16;

  template <class Thread>
  RH_DEVICE void Run(const Thread& thread) const {
    const int first = thread.block * kBand;
    const int rows = x.rows - first < kBand ? x.rows - first : kBand;
    for (int i = thread.index / kWarp; i < rows; i += thread.count / kWarp)
      Measure(thread, first + i, thread.shared + 2 * i);
    thread.Sync();
    ForColumns(thread, x.width, [&](int column) {
      const Pack weights = Add(weight.Load(0, 0, column), offset);
      Pack of_weights = {};
      for (int i = 0; i < rows; ++i) {
        const auto scale = static_cast<float>(thread.shared[2 * i]);
        const auto pull = static_cast<float>(thread.shared[2 * i + 1]);
        const Pack values = x.Load(first + i, 0, column);
        const Pack given = gradient.Load(first + i, 0, column);
        of_weights = Map([&](float total, float v, float g) { return total + g * (v * scale); },
                         of_weights, values, given);
        const Pack found =
            Map([&](float v, float g, float w) { return (g * w - v * pull) * scale; }, values,
                given, weights);
        out.Store(first + i, 0, column,
                  residual.defined() ? Add(found, residual.Load(first + i, 0, column)) : found);
      }
      if (bands.defined()) bands.Store(thread.block, 0, column, of_weights);
    });
  }

  // One warp finds the row's inverse RMS, and the gradient's component along the row.
  template <class Thread>
  RH_DEVICE void Measure(const Thread& thread, int row, double* results) const {
    float squares = 0;
    float along = 0;
    for (int column = thread.index % kWarp * kPack; column < x.width; column += kWarp * kPack) {
      const Pack values = x.Load(row, 0, column);
      squares += Dot(values, values);
      along +=
          Dot(values, Map([](float g, float w) { return g * w; }, gradient.Load(row, 0, column),
                          Add(weight.Load(0, 0, column), offset)));
    }
    const float scale = 1 / sqrtf(ReduceLanes(thread, squares) / x.width + eps);
    const float pull = ReduceLanes(thread, along) / x.width * scale * scale;
    if (thread.index % kWarp > 0) return;
    results[0] = scale;
    results[1] = pull;
  }

  Array x;
  Array weight;
  Array gradient;
  Array residual;
  Array out;
  Array bands;
  float eps;
  float offset;
};

// Each block adds the sums of kColumns columns of `terms` to `sum`, which is one row.
struct ColumnSums {
  static constexpr int kColumns = kSharedWords / (kMaxThreads / kWarp);

  template <class Thread>
  RH_DEVICE void Run(const Thread& thread) const {
    constexpr int kLanes = kColumns / kPack;
    const int first = thread.block * kColumns;
    const int offset = thread.index % kLanes * kPack;
    Pack own = {};
    for (int row = thread.index / kLanes; row < terms.rows && first + offset < terms.width;
         row += thread.count / kLanes)
      own = Add(own, terms.Load(row, 0, first + offset));
    RH_UNROLL
    for (int i = 0; i < kPack; ++i) {
      for (int mask = kLanes; mask < kWarp; mask *= 2) own[i] += thread.Xor(own[i], mask);
      if (thread.index % kWarp < kLanes)
        thread.shared[thread.index / kWarp * kColumns + offset + i] = own[i];
    }
    thread.Sync();
    if (thread.index >= kColumns || first + thread.index >= terms.width) return;
    double total = sum.Get(0, 0, first + thread.index);
    for (int warp = 0; warp < thread.count / kWarp; ++warp)
      total += thread.shared[warp * kColumns + thread.index];
    sum.Set(0, 0, first + thread.index, static_cast<float>(total));
  }

  Array terms;
  Array sum;
};

RH_DEVICE float Sigmoid(float x) { return 1 / (1 + expf(-x)); }

// Both SiLU and GELU multiply the gate by this.
RH_DEVICE float Opening(float gate, bool is_gelu) {
  return Sigmoid(is_gelu ? gate * (kGeluLinear + kGeluCubic * gate * gate) : gate);
}

// In the two kernels of SwiGLU and GeGLU, each block takes one row.
struct GluForward {
  template <class Thread>
  RH_DEVICE void Run(const Thread& thread) const {
    ForColumns(thread, out.width, [&](int column) {
      out.Store(thread.block, 0, column,
                Map([&](float gate, float up) { return gate * Opening(gate, is_gelu) * up; },
                    gate_up.Half(0).Load(thread.block, 0, column),
                    gate_up.Half(1).Load(thread.block, 0, column)));
    });
  }

  Array gate_up;
  Array out;
  bool is_gelu;
};

struct GluBackward {
  template <class Thread>
  RH_DEVICE void Run(const Thread& thread) const {
    const int row = thread.block;
    ForColumns(thread, gradient.width, [&](int column) {
      const Pack gates = gate_up.Half(0).Load(row, 0, column);
      const Pack ups = gate_up.Half(1).Load(row, 0, column);
      const Pack given = gradient.Load(row, 0, column);
      const Pack opens = Map([&](float gate) { return Opening(gate, is_gelu); }, gates);
      const auto of_gate = [&](float g, float open, float gate, float up) {
        const float slope = is_gelu ? gate * (kGeluLinear + 3 * kGeluCubic * gate * gate) : gate;
        return g * open * up * (1 + slope * (1 - open));
      };
      const auto of_up = [](float g, float open, float gate) { return g * open * gate; };
      out.Half(0).Store(row, 0, column, Map(of_gate, given, opens, gates, ups));
      out.Half(1).Store(row, 0, column, Map(of_up, given, opens, gates));
    });
  }

  Array gate_up;
  Array gradient;
  Array out;
  bool is_gelu;
};

}  // namespace rankherd::gpu
