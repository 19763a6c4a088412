// This file is the CPU's kernel for multiplying a few rows by a large matrix, as decoding does.
//
// BLAS first repacks the matrix into its own layout, which for few rows takes longer than the
// arithmetic. This kernel packs the rows instead, one per SIMD lane. It reads the weights once and
// in place, while it prefetches the next ones. It is batch-invariant: a row's result does not
// depend on the other rows or on how many there are.
#pragma once

#include <algorithm>
#include <numeric>
#include <type_traits>

#include "worker/ops/cpu/kernels.h"
#include "worker/ops/cpu/simd.h"

namespace rankherd::RANKHERD_ISA {

// In this kernel, a block is kLanes rows of x, and a panel is kPanelColumns rows of the weight.
template <class T>
class SkinnyMatmulKernel {
 public:
  explicit SkinnyMatmulKernel(const SkinnyMatmul& product)
      : product_(product),
        depth_(product.depth),
        block_floats_((depth_ + kLanes - 1) / kLanes * kLanes * kLanes),
        blocks_((product.rows + kLanes - 1) / kLanes) {}

  void Run() {
    for (int64_t block = 0; block < blocks_; ++block) Pack(block);
    for (int64_t first = 0; first < product_.columns; first += kPanelColumns) {
      const int64_t columns = std::min(kPanelColumns, product_.columns - first);
      const T* panel = static_cast<const T*>(product_.weight) + first * depth_;
      MultiplyPanel(AsFloats(panel, columns), panel + columns * depth_);
      for (int64_t block = 0; block < blocks_; ++block) Unpack(block, first, columns);
    }
  }

 private:
  // A register tile's accumulators take three quarters of the vector registers.
  static constexpr int64_t kTileBlocks = kLanes == 16 ? 3 : 2;
  static constexpr int64_t kTileColumns = kLanes == 16 ? 8 : 6;
  static constexpr int64_t kPanelColumns = std::lcm(kTileColumns, kLanes);
  static_assert(kSkinnyColumns % kPanelColumns == 0);

  float* Packed(int64_t block) const { return product_.scratch + block * block_floats_; }
  int64_t RowsOf(int64_t block) const { return std::min(kLanes, product_.rows - block * kLanes); }

  // Transposes one block of x into the scratch memory, as [depth, kLanes].
  void Pack(int64_t block) const {
    const T* rows = static_cast<const T*>(product_.x) + block * kLanes * depth_;
    ForVectors(depth_, [&](int64_t first, int64_t count) {
      Square square = {};
      for (int64_t row = 0; row < RowsOf(block); ++row)
        square[row] = Load(rows + row * depth_ + first, count);
      Transpose(square);
      for (int64_t i = 0; i < kLanes; ++i) Store(Packed(block) + (first + i) * kLanes, square[i]);
    });
  }

  void Unpack(int64_t block, int64_t first_column, int64_t columns) {
    T* out = static_cast<T*>(product_.out) + block * kLanes * product_.out_stride + first_column;
    ForVectors(columns, [&](int64_t first, int64_t count) {
      Square square;
      std::copy_n(&sums_[block][first], kLanes, square.begin());
      Transpose(square);
      for (int64_t row = 0; row < RowsOf(block); ++row)
        Store(out + row * product_.out_stride + first, square[row], count);
    });
  }

  // Returns the panel as rows of floats. A bf16 or partial panel is converted and padded
  // with zeros in the scratch memory.
  const float* AsFloats(const T* panel, int64_t columns) const {
    if constexpr (std::is_same_v<T, float>) {
      if (columns == kPanelColumns) return panel;
    }
    float* copy = Packed(blocks_);
    ForVectors(columns * depth_,
               [&](int64_t i, int64_t n) { Store(copy + i, Load(panel + i, n), n); });
    std::memset(copy + columns * depth_, 0, (kPanelColumns - columns) * depth_ * sizeof(float));
    return copy;
  }

  void MultiplyPanel(const float* panel, const T* next_panel) {
    const int64_t tiles = (blocks_ + kTileBlocks - 1) / kTileBlocks;
    ahead_ = reinterpret_cast<const char*>(next_panel);
    pace_ = (kTileColumns * int64_t{sizeof(T)} + tiles - 1) / tiles;
    for (int64_t column = 0; column < kPanelColumns; column += kTileColumns) {
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const int64_t first = blocks_ * tile / tiles;
        const int64_t count = blocks_ * (tile + 1) / tiles - first;
        if (count == 1) MultiplyTile<1>(first, panel, column);
        if (count == 2) MultiplyTile<2>(first, panel, column);
        if (count == 3) MultiplyTile<kTileBlocks>(first, panel, column);
      }
    }
  }

  // Prefetches part of the next panel. Successive turns alternate between four places in it,
  // because the hardware prefetcher then runs ahead in each of them.
  [[gnu::always_inline]] void Prefetch(uint64_t turn) const {
    constexpr uint64_t kPlaces = 4;
    const uint64_t place = turn % kPlaces * (depth_ * pace_ / kPlaces);
    __builtin_prefetch(ahead_ + place + turn / kPlaces * 2 * pace_, /*write=*/0, /*locality=*/2);
  }

  template <int kBlocks>
  [[gnu::noinline]] void MultiplyTile(int64_t first_block, const float* panel, int64_t column) {
    const float* rows = Packed(first_block);
    const float* weights = panel + column * depth_;
    std::array<std::array<Vector, kTileColumns>, kBlocks> sums = {};
    for (int64_t k = 0; k < depth_; ++k) {
      if (k % 2 == 0) Prefetch(k / 2);
#pragma GCC unroll 8
      for (int64_t i = 0; i < kTileColumns; ++i) {
#pragma GCC unroll 3
        for (int64_t block = 0; block < kBlocks; ++block)
          sums[block][i] +=
              Load(rows + block * block_floats_ + k * kLanes) * weights[i * depth_ + k];
      }
    }
    ahead_ += depth_ * pace_;
#pragma GCC unroll 3
    for (int64_t block = 0; block < kBlocks; ++block) {
#pragma GCC unroll 8
      for (int64_t i = 0; i < kTileColumns; ++i)
        sums_[first_block + block][column + i] = sums[block][i];
    }
  }

  const SkinnyMatmul product_;
  const int64_t depth_;
  const int64_t block_floats_;
  const int64_t blocks_;
  // The prefetching of the next panel is spread evenly over the work on the current one. It
  // advances by `pace_` bytes per step of the depth loop, which is at most half a cache line.
  const char* ahead_ = nullptr;
  int64_t pace_ = 0;
  // The results for the current panel: [block, column, row].
  std::array<std::array<Vector, kPanelColumns>, kMaxSkinnyRows / kLanes> sums_;
};

template <class T>
void Matmul(const SkinnyMatmul& product) {
  SkinnyMatmulKernel<T>(product).Run();
}

}  // namespace rankherd::RANKHERD_ISA
