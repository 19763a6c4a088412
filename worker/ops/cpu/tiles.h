// This file has the two steps from which the CPU's larger fp32 matmuls are built, as in BLIS:
// packing the right operand into panels, and multiplying a few rows by one panel in registers.
#pragma once

#include <algorithm>

#include "worker/ops/cpu/kernels.h"
#include "worker/ops/cpu/simd.h"

namespace rankherd::RANKHERD_ISA {

// A tile is kTileRows rows by kPanel columns. Its sums take three quarters of the vector registers.
inline constexpr int64_t kTileVectors = kLanes / 4;
inline constexpr int64_t kPanel = kTileVectors * kLanes;
inline constexpr int64_t kTileRows = 6;
static_assert(kPanel <= kWidestPanel);

inline void FetchAhead(const float* address) {
  __builtin_prefetch(address, /*write=*/0, /*locality=*/2);
}

// Copies `lines` lines of `length` elements, which are `stride` apart, so that element i of line j
// goes to to[i * to_stride + j]. The lines are padded with lines of zeros to a multiple of kLanes.
inline void CopyTransposed(const float* from, int64_t stride, int64_t lines, int64_t length,
                           float* to, int64_t to_stride) {
  for (int64_t line = 0; line < lines; line += kLanes) {
    const int64_t count = std::min(kLanes, lines - line);
    const auto copy = [&](int64_t i, int64_t n, int64_t height) __attribute__((always_inline)) {
      Square square;
#pragma GCC unroll 16
      for (int64_t j = 0; j < kLanes; ++j)
        square[j] = j < height ? Load(from + (line + j) * stride + i, n) : Vector{};
      Transpose(square);
#pragma GCC unroll 16
      for (int64_t j = 0; j < kLanes; ++j) {
        if (j < n) Store(to + (i + j) * to_stride + line, square[j]);
      }
    };
    ForVectors(length, [&](int64_t i, int64_t n) {
      for (int64_t j = 0; j < kLanes && i % 16 == 0; ++j)
        FetchAhead(from + (line + kLanes + j) * stride + i);
      count == kLanes&& n == kLanes ? copy(i, kLanes, kLanes) : copy(i, n, count);
    });
  }
}

// Packs `right`, [depth, columns], into panels of [depth, kPanel]. The last is padded with zeros.
inline void PackPanels(const StridedMatrix& right, int64_t depth, int64_t columns, float* to) {
  const auto& [from, stride, is_transposed] = right;
  if (columns % kPanel > 0)
    std::fill_n(to + columns / kPanel * kPanel * depth, kPanel * depth, 0.0F);
  for (int64_t i = 0; is_transposed && i < columns; i += kPanel)
    CopyTransposed(from + i * stride, stride, std::min(kPanel, columns - i), depth, to + i * depth,
                   kPanel);
  for (int64_t k = 0; !is_transposed && k < depth; ++k) {
    ForVectors(columns, [&](int64_t i, int64_t n) {
      FetchAhead(from + (k + 8) * stride + i);
      Store(to + (i & -kPanel) * depth + k * kPanel + (i & (kPanel - 1)),
            Load(from + k * stride + i, n));
    });
  }
}

// A Tile has the arguments of out = left * panel, or of out += left * panel.
struct Tile {
  const float* left;  // [rows, depth]
  int64_t left_stride;
  const float* panel;
  float* out;  // [rows, columns]
  int64_t out_stride;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  bool adds;
  // The tile prefetches `depth` floats from here on.
  const float* ahead = nullptr;
};

template <bool kLeftIsTransposed = false>
[[gnu::noinline]] void MultiplyTile(const Tile& tile) {
  const int64_t step = kLeftIsTransposed ? tile.left_stride : 1;
  std::array<const float*, kTileRows> lines;
  std::array<std::array<Vector, kTileVectors>, kTileRows> sums = {};
#pragma GCC unroll 6
  for (int64_t row = 0; row < kTileRows; ++row) {
    lines[row] =
        tile.left + std::min(row, tile.rows - 1) * (kLeftIsTransposed ? 1 : tile.left_stride);
    for (int64_t i = 0; i < kPanel; i += 16) FetchAhead(tile.out + row * tile.out_stride + i);
  }
  const float* panel = tile.panel;
  // If this loop is unrolled, the compiler spills one of the sums.
#pragma GCC unroll 1
  for (int64_t k = 0; k < tile.depth * step; k += step, panel += kPanel) {
    if constexpr (!kLeftIsTransposed) FetchAhead(tile.ahead + k);
#pragma GCC unroll 6
    for (int64_t row = 0; row < kTileRows; ++row) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < kTileVectors; ++i)
        sums[row][i] += lines[row][k] * Load(panel + i * kLanes);
    }
  }
  const auto finish = [&, tile](int64_t rows, int64_t columns) __attribute__((always_inline)) {
#pragma GCC unroll 6
    for (int64_t row = 0; row < kTileRows; ++row) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < kTileVectors; ++i) {
        const int64_t count = std::min(kLanes, columns - i * kLanes);
        float* out = tile.out + row * tile.out_stride + i * kLanes;
        if (row < rows && count > 0)
          Store(out, tile.adds ? Load(out, count) + sums[row][i] : sums[row][i], count);
      }
    }
  };
  tile.rows == kTileRows&& tile.columns == kPanel ? finish(kTileRows, kPanel)
                                                  : finish(tile.rows, tile.columns);
}

// Multiplies all tiles of a product whose right operand was packed with a depth of `packed_depth`.
// The sizes in `whole` may be those of any number of tiles.
template <bool kLeftIsTransposed = false>
void MultiplyPacked(const Tile& whole, int64_t packed_depth) {
  Tile tile = whole;
  for (int64_t row = 0; row < whole.rows; row += kTileRows) {
    tile.left = whole.left + row * (kLeftIsTransposed ? 1 : whole.left_stride);
    tile.rows = std::min(kTileRows, whole.rows - row);
    for (int64_t column = 0; column < whole.columns; column += kPanel) {
      tile.panel = whole.panel + column * packed_depth;
      tile.out = whole.out + row * whole.out_stride + column;
      tile.columns = std::min(kPanel, whole.columns - column);
      // While the rows meet their first panels, the next rows are fetched, one with each panel.
      tile.ahead = tile.left + (kTileRows + column / kPanel % kTileRows) * whole.left_stride;
      MultiplyTile<kLeftIsTransposed>(tile);
    }
  }
}

}  // namespace rankherd::RANKHERD_ISA
