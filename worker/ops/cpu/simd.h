// This file defines SIMD vectors of floats, as wide as the instruction set being compiled for
// allows.
//
// All code that depends on the instruction set is in the namespace RANKHERD_ISA, so that the linker
// never substitutes one set's copy of an inline function for another's.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <utility>

namespace rankherd::RANKHERD_ISA {

#ifdef __AVX512F__
inline constexpr int64_t kLanes = 16;
#else
inline constexpr int64_t kLanes = 8;
#endif

using Vector [[gnu::vector_size(4 * kLanes)]] = float;
using Words [[gnu::vector_size(4 * kLanes)]] = uint32_t;
using HalfWords [[gnu::vector_size(2 * kLanes)]] = uint16_t;
using Square = std::array<Vector, kLanes>;

struct Bf16 {
  uint16_t bits;
};

// If `count` is below kLanes, the loads and stores here touch only `count` elements, and a load
// fills the other lanes with 0.
template <class Lanes>
Lanes LoadLanes(const void* from, int64_t count) {
  Lanes lanes = {};
  if (count == kLanes) {
    std::memcpy(&lanes, from, sizeof lanes);
    return lanes;
  }
  Lanes some = {};
  std::memcpy(&some, from, count * sizeof some[0]);
  return some;
}

template <class Lanes>
void StoreLanes(void* to, Lanes lanes, int64_t count) {
  if (count == kLanes) {
    std::memcpy(to, &lanes, sizeof lanes);
  } else {
    const Lanes some = lanes;
    std::memcpy(to, &some, count * sizeof some[0]);
  }
}

inline Vector Load(const float* from, int64_t count = kLanes) {
  return LoadLanes<Vector>(from, count);
}

inline Vector Load(const Bf16* from, int64_t count = kLanes) {
  const Words words = __builtin_convertvector(LoadLanes<HalfWords>(from, count), Words);
  return std::bit_cast<Vector>(words << 16);
}

inline void Store(float* to, Vector x, int64_t count = kLanes) { StoreLanes(to, x, count); }

// Stores `x` as bf16, rounding to nearest with ties to even.
inline void Store(Bf16* to, Vector x, int64_t count = kLanes) {
  const auto words = std::bit_cast<Words>(x);
  const Words rounded = (words + 0x7fff + ((words >> 16) & 1)) >> 16;
  const Words kept = (words & 0x7fffffff) > 0x7f800000 ? Words{} + 0x7fc0 : rounded;  // NaN
  StoreLanes(to, __builtin_convertvector(kept, HalfWords), count);
}

// Calls `visit(first, count)` for each vector-sized piece of `width` elements. The last piece may
// be short.
template <class Visitor>
[[gnu::always_inline]] inline void ForVectors(int64_t width, Visitor visit) {
  int64_t first = 0;
  for (; first + kLanes <= width; first += kLanes) visit(first, kLanes);
  if (first < width) visit(first, width - first);
}

// Returns `x` with `filler` in the lanes from `count` on.
inline Vector Filled(Vector x, int64_t count, float filler) {
  for (int64_t lane = count; lane < kLanes; ++lane) x[lane] = filler;
  return x;
}

// Returns every second lane of `a` and then of `b`, starting at lane `kFirst`.
template <int kFirst>
Vector Alternate(Vector a, Vector b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(a, b, (2 * kLane + kFirst)...);
  }(std::make_integer_sequence<int, kLanes>());
}

inline float Sum(Vector x) {
  for (int64_t left = kLanes; left > 1; left /= 2) x = Alternate<0>(x, x) + Alternate<1>(x, x);
  return x[0];
}

// Returns a vector whose lane i is the sum of `rows[i]`.
inline Vector SumEach(Square rows) {
#pragma GCC unroll 4
  for (int64_t left = kLanes / 2; left >= 1; left /= 2) {
    for (int64_t i = 0; i < left; ++i) {
      rows[i] =
          Alternate<0>(rows[2 * i], rows[2 * i + 1]) + Alternate<1>(rows[2 * i], rows[2 * i + 1]);
    }
  }
  return rows[0];
}

// Transposes a square in place. Each round of shuffles rotates the bits of every element's index by
// one, so log2(kLanes) rounds swap the row and the column.
inline void Transpose(Square& rows) {
#pragma GCC unroll 4
  for (int64_t left = kLanes; left > 1; left /= 2) {
    const Square before = rows;
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      rows[i] = Alternate<0>(before[2 * i], before[2 * i + 1]);
      rows[i + kLanes / 2] = Alternate<1>(before[2 * i], before[2 * i + 1]);
    }
  }
}

// Returns e^x, accurate to 2 ulp for x from -87 to 88. The result is 0 below that range, and e^88
// above it. NaN stays NaN.
inline Vector Exp(Vector x) {
  // Adding this constant rounds a float to an integer, and leaves that in the mantissa's low bits.
  constexpr float kRounder = 0x1.8p23F;
  // ln 2 is split into a short part, whose multiples are exact, and a remainder (Cody-Waite).
  constexpr float kLn2 = 0x1.63p-1F;
  constexpr auto kLn2Rest = static_cast<float>(0.6931471805599453 - kLn2);
  const Vector bounded = x > 88 ? Vector{} + 88 : x < -87 ? Vector{} - 87 : x;
  const Vector rounded = bounded * 1.442695F + kRounder;
  const Vector twos = rounded - kRounder;
  const Vector rest = bounded - twos * kLn2 - twos * kLn2Rest;
  Vector series = Vector{} + 1.0F / 5040;
  for (const float factorial : {720.0F, 120.0F, 24.0F, 6.0F, 2.0F, 1.0F, 1.0F})
    series = series * rest + 1 / factorial;
  const auto power = std::bit_cast<Vector>((std::bit_cast<Words>(rounded) + 127) << 23);
  return x < -87 ? Vector{} : series * power;
}

}  // namespace rankherd::RANKHERD_ISA
