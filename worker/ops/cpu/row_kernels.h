// This file has the CPU kernels that process one row at a time. kernels.h has their contracts.
#pragma once

#include <algorithm>
#include <cmath>

#include "worker/ops/cpu/kernels.h"
#include "worker/ops/cpu/simd.h"
#include "worker/ops/gelu.h"

namespace rankherd::RANKHERD_ISA {

// Read() and Write() give typed access to the rows that the kernel table passes as `void*`.
template <class T>
Vector Read(const void* row, int64_t first, int64_t count) {
  return Load(static_cast<const T*>(row) + first, count);
}

template <class T>
void Write(void* row, int64_t first, int64_t count, Vector x) {
  Store(static_cast<T*>(row) + first, x, count);
}

template <class T>
float InverseRms(const void* x, float eps, int64_t width) {
  Vector squares = {};
  ForVectors(width, [&](int64_t i, int64_t n) { squares += Read<T>(x, i, n) * Read<T>(x, i, n); });
  return 1 / std::sqrt(Sum(squares) / static_cast<float>(width) + eps);
}

template <class T>
void Norm(const void* x, const void* weight, float eps, float offset, int64_t width, void* out) {
  const float scale = InverseRms<T>(x, eps, width);
  ForVectors(width, [&](int64_t i, int64_t n) {
    Write<T>(out, i, n, Read<T>(x, i, n) * scale * (Read<T>(weight, i, n) + offset));
  });
}

template <class T>
void NormBackward(const void* x, const void* weight, const void* gradient, float eps, float offset,
                  int64_t width, void* x_gradient, float* weight_gradient) {
  const float scale = InverseRms<T>(x, eps, width);
  Vector along = {};
  ForVectors(width, [&](int64_t i, int64_t n) {
    const Vector term = Read<T>(gradient, i, n) * (Read<T>(x, i, n) * scale);
    Store(weight_gradient + i, Load(weight_gradient + i, n) + term, n);
    along += term * (Read<T>(weight, i, n) + offset);
  });
  // RMSNorm does not change when x is scaled, so the gradient's component along x is removed.
  const float pull = Sum(along) / static_cast<float>(width) * scale;
  ForVectors(width, [&](int64_t i, int64_t n) {
    const Vector weighted = Read<T>(gradient, i, n) * (Read<T>(weight, i, n) + offset);
    Write<T>(x_gradient, i, n, (weighted - Read<T>(x, i, n) * pull) * scale);
  });
}

inline Vector Sigmoid(Vector x) { return 1 / (1 + Exp(-x)); }

// Both SiLU and GELU multiply the gate by this.
template <bool kIsGelu>
Vector Opening(Vector gate) {
  return Sigmoid(kIsGelu ? gate * (kGeluLinear + kGeluCubic * gate * gate) : gate);
}

template <class T, bool kIsGelu>
void Glu(const void* gate_up, int64_t width, void* out) {
  ForVectors(width, [&](int64_t i, int64_t n) {
    const Vector gate = Read<T>(gate_up, i, n);
    Write<T>(out, i, n, gate * Opening<kIsGelu>(gate) * Read<T>(gate_up, width + i, n));
  });
}

template <class T, bool kIsGelu>
void GluBackward(const void* gate_up, const void* gradient, int64_t width, void* out) {
  ForVectors(width, [&](int64_t i, int64_t n) {
    const Vector gate = Read<T>(gate_up, i, n);
    const Vector open = Opening<kIsGelu>(gate);
    const Vector slope = kIsGelu ? gate * (kGeluLinear + 3 * kGeluCubic * gate * gate) : gate;
    const Vector through = Read<T>(gradient, i, n) * open;
    Write<T>(out, i, n, through * Read<T>(gate_up, width + i, n) * (1 + slope * (1 - open)));
    Write<T>(out, width + i, n, through * gate);
  });
}

template <class T>
void Rotate(const void* x, const void* cos, const void* sin, float direction, int64_t width,
            void* out) {
  const int64_t half = width / 2;
  ForVectors(half, [&](int64_t i, int64_t n) {
    const Vector first = Read<T>(x, i, n);
    const Vector second = Read<T>(x, half + i, n);
    const Vector stay = Read<T>(cos, half + i, n);
    const Vector turn = Read<T>(sin, half + i, n) * direction;
    Write<T>(out, i, n, first * stay - second * turn);
    Write<T>(out, half + i, n, second * stay + first * turn);
  });
}

inline float Peak(const float* x, int64_t width) {
  Vector peaks = Vector{} + x[0];
  ForVectors(width, [&](int64_t i, int64_t n) {
    const Vector next = Filled(Load(x + i, n), n, x[0]);
    peaks = next > peaks ? next : peaks;
  });
  float peak = peaks[0];
  for (int64_t lane = 1; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
  return peak;
}

// The number of terms that are summed in fp32 before the sum moves to a double. In one fp32 sum
// over a whole vocabulary, the unlikely tokens would be rounded away.
inline constexpr int64_t kSumChunk = 512;

inline SoftmaxSummary Summarize(const float* logits, int64_t width) {
  const float peak = Peak(logits, width);
  double mass = 0;
  double surprise = 0;
  for (int64_t first = 0; first < width; first += kSumChunk) {
    Vector masses = {};
    Vector surprises = {};
    ForVectors(std::min(kSumChunk, width - first), [&](int64_t i, int64_t n) {
      const Vector shifted = Filled(Load(logits + first + i, n) - peak, n, -1e30F);
      const Vector weight = Exp(shifted);
      masses += weight;
      surprises -= weight * shifted;
    });
    mass += Sum(masses);
    surprise += Sum(surprises);
  }
  const double lse = std::log(mass);
  return {peak, static_cast<float>(lse), static_cast<float>(lse + surprise / mass)};
}

inline void Weigh(float* logits, const SoftmaxSummary& summary, float constant, float slope,
                  int64_t width) {
  ForVectors(width, [=](int64_t i, int64_t n) {
    const Vector logprob = Load(logits + i, n) - summary.peak - summary.lse;
    Store(logits + i, Exp(logprob) * (constant + slope * logprob), n);
  });
}

inline double MassFrom(const float* probs, float least, int64_t width) {
  double mass = 0;
  for (int64_t first = 0; first < width; first += kSumChunk) {
    Vector masses = {};
    ForVectors(std::min(kSumChunk, width - first), [&](int64_t i, int64_t n) {
      const Vector some = Load(probs + first + i, n);
      masses += some >= least ? some : Vector{};
    });
    mass += Sum(masses);
  }
  return mass;
}

inline float Threshold(const float* probs, double mass, int64_t width) {
  uint32_t bits = 0;
  for (uint32_t bit = 1 << (kProbabilityBits - 1); bit > 0; bit /= 2) {
    if (MassFrom(probs, std::bit_cast<float>(bits | bit), width) >= mass) bits |= bit;
  }
  return std::bit_cast<float>(bits);
}

}  // namespace rankherd::RANKHERD_ISA
