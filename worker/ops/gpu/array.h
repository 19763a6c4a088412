// This file defines how rankherd's own GPU kernels see memory.
//
// The headers of the kernels are plain C++ that both nvcc and the host's compiler accept, and they
// include nothing of ATen. Tests run the same source on the host, where every access is checked.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>

#ifdef __CUDACC__
#define RH_DEVICE __device__ __forceinline__
#define RH_UNROLL _Pragma("unroll")
#else
#define RH_DEVICE inline
#define RH_UNROLL
#endif

namespace rankherd::gpu {

// A thread loads and stores this many consecutive elements at once.
inline constexpr int kPack = 8;
using Pack = std::array<float, kPack>;

constexpr int PacksIn(int width) { return (width + kPack - 1) / kPack; }

// Applies `function` to the packs' elements, position by position.
template <class Function, class... Packs>
RH_DEVICE Pack Map(Function function, const Packs&... packs) {
  Pack result;
  RH_UNROLL
  for (int i = 0; i < kPack; ++i) result[i] = function(packs[i]...);
  return result;
}

RH_DEVICE Pack Add(const Pack& a, const Pack& b) {
  return Map([](float x, float y) { return x + y; }, a, b);
}

RH_DEVICE Pack Add(const Pack& a, float b) {
  return Map([&](float x) { return x + b; }, a);
}

RH_DEVICE float Dot(const Pack& a, const Pack& b) {
  float sum = 0;
  RH_UNROLL
  for (int i = 0; i < kPack; ++i) sum += a[i] * b[i];
  return sum;
}

RH_DEVICE float FromBits(uint32_t bits) { return std::bit_cast<float>(bits); }

// Rounds to nearest with ties to even, and returns the bf16 in the upper 16 bits.
RH_DEVICE uint32_t RoundToBf16(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  if ((bits & 0x7fffffff) > 0x7f800000) return 0x7fc00000;  // NaN
  return (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
}

// Memory is the range of addresses that a tensor covers. An optional argument has none.
struct Memory {
  // No other field of a kernel starts with this value, so simulated GPUs find each Memory by it.
  static constexpr int64_t kUndefinedBytes = INT64_MIN;

  RH_DEVICE bool defined() const { return data != nullptr; }

  template <class T>
  RH_DEVICE T* At(int64_t index, [[maybe_unused]] int count = 1) const {
#ifndef __CUDACC__
    if (index < 0 || (index + count) * int64_t{sizeof(T)} > bytes) std::abort();
#endif
    return static_cast<T*>(data) + index;
  }

  void* data = nullptr;
  int64_t bytes = kUndefinedBytes;
  bool is_output = false;
};

// A List is a contiguous tensor of indices or settings.
template <class T>
struct List : Memory {
  RH_DEVICE T& operator[](int64_t index) const { return *At<T>(index); }
};

// An Array is a tensor of fp32 or bf16, seen as [rows, heads, width]. Its last axis is contiguous.
// Kernels compute in fp32 with either dtype, and are bound by memory, so the dtype is not a
// template parameter.
struct Array : Memory {
  // Returns the elements from `column` on. Those at or beyond `width` are 0.
  RH_DEVICE Pack Load(int64_t row, int head, int column) const {
    const int64_t first = Offset(row, head, column);
    Pack pack;
    if (!IsVector(first, column)) {
      RH_UNROLL
      for (int i = 0; i < kPack; ++i) pack[i] = column + i < width ? Get(row, head, column + i) : 0;
    } else if (is_bf16) {
      const Vector words = *reinterpret_cast<const Vector*>(At<uint16_t>(first, kPack));
      RH_UNROLL
      for (int i = 0; i < kPack; ++i)
        pack[i] = FromBits(i % 2 == 0 ? words.at[i / 2] << 16 : words.at[i / 2] & 0xffff0000);
    } else {
      const auto* vectors = reinterpret_cast<const Vector*>(At<float>(first, kPack));
      const std::array<Vector, 2> words = {vectors[0], vectors[1]};
      RH_UNROLL
      for (int i = 0; i < kPack; ++i) pack[i] = FromBits(words[i / 4].at[i % 4]);
    }
    return pack;
  }

  // Stores the elements that fall below `width`.
  RH_DEVICE void Store(int64_t row, int head, int column, const Pack& pack) const {
    const int64_t first = Offset(row, head, column);
    if (!IsVector(first, column)) {
      RH_UNROLL
      for (int i = 0; i < kPack; ++i) {
        if (column + i < width) Set(row, head, column + i, pack[i]);
      }
    } else if (is_bf16) {
      Vector words;
      RH_UNROLL
      for (int i = 0; i < kPack; i += 2)
        words.at[i / 2] = RoundToBf16(pack[i]) >> 16 | RoundToBf16(pack[i + 1]);
      *reinterpret_cast<Vector*>(At<uint16_t>(first, kPack)) = words;
    } else {
      std::array<Vector, 2> words;
      RH_UNROLL
      for (int i = 0; i < kPack; ++i) words[i / 4].at[i % 4] = std::bit_cast<uint32_t>(pack[i]);
      auto* vectors = reinterpret_cast<Vector*>(At<float>(first, kPack));
      vectors[0] = words[0];
      vectors[1] = words[1];
    }
  }

  RH_DEVICE float Get(int64_t row, int head, int column) const {
    const int64_t index = Offset(row, head, column);
    return is_bf16 ? FromBits(uint32_t{*At<uint16_t>(index)} << 16) : *At<float>(index);
  }

  RH_DEVICE void Set(int64_t row, int head, int column, float value) const {
    if (is_bf16) {
      *At<uint16_t>(Offset(row, head, column)) = RoundToBf16(value) >> 16;
    } else {
      *At<float>(Offset(row, head, column)) = value;
    }
  }

  // Returns the values that a Load() would find after a Store() of `pack`.
  RH_DEVICE Pack Rounded(const Pack& pack) const {
    return is_bf16 ? Map([](float x) { return FromBits(RoundToBf16(x)); }, pack) : pack;
  }

  // Returns `count` columns of the last axis, or its first or second half.
  RH_DEVICE Array Columns(int first, int count) const {
    Array part = *this;
    part.width = count;
    part.start = start + first;
    return part;
  }
  RH_DEVICE Array Half(int which) const { return Columns(which * (width / 2), width / 2); }

  // The offset and the strides count elements.
  int64_t start = 0;
  int64_t row_stride = 0;
  int64_t head_stride = 0;
  int rows = 0;
  int heads = 0;
  int width = 0;
  bool is_bf16 = false;

 private:
  // A GPU moves these 16 bytes with one instruction, and faults if they are not aligned.
  struct alignas(16) [[gnu::may_alias]] Vector {
    uint32_t at[4];
  };

  RH_DEVICE int64_t Offset(int64_t row, int head, int column) const {
#ifndef __CUDACC__
    if (row < 0 || row >= rows || head < 0 || head >= heads || column >= width) std::abort();
#endif
    return start + row * row_stride + head * head_stride + column;
  }

  RH_DEVICE bool IsVector(int64_t first, int column) const {
    const uint64_t address = reinterpret_cast<uint64_t>(data) + first * (is_bf16 ? 2 : 4);
    return column + kPack <= width && address % sizeof(Vector) == 0;
  }
};

}  // namespace rankherd::gpu
