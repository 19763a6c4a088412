// This file is the CPU's kernel for fp32 matmuls with many rows.
//
// Unlike oneDNN, it needs no code generation for each new shape, and training's shapes hardly ever
// repeat. It also adds to a sum in place. An element's terms are summed in an order that depends
// only on the depth, so the number of threads does not change the result.
#pragma once

#include "worker/ops/cpu/tiles.h"

namespace rankherd::RANKHERD_ISA {

// A block of the right operand's panels stays in the L2 cache, while a tile's rows of the left
// operand stay in the L1 cache.
inline void MatmulInBlocks(const BlockedMatmul& product) {
  // Processors with narrower vectors also have smaller L2 caches.
  constexpr int64_t kBlockFloats = kMatmulBlockFloats * kLanes / kWidestVector;
  constexpr int64_t kStrip = 64;
  const int64_t turns = (product.depth + kMatmulDepth - 1) / kMatmulDepth;
  const int64_t panels = (product.columns + kPanel - 1) / kPanel;
  for (int64_t turn = 0; turn < turns; ++turn) {
    const int64_t first = product.depth * turn / turns;
    const int64_t depth = product.depth * (turn + 1) / turns - first;
    StridedMatrix left = product.left.From(0, first);
    if (left.is_transposed) {
      float* copy = product.scratch + kMatmulBlockFloats;
      for (int64_t row = 0; row < product.rows; row += kStrip) {
        CopyTransposed(left.data + row, left.stride, depth, std::min(kStrip, product.rows - row),
                       copy + row * kMatmulLeftStride, kMatmulLeftStride);
      }
      left = {copy, kMatmulLeftStride, false};
    }
    const int64_t most = kBlockFloats / (depth * kPanel);
    const int64_t blocks = (panels + most - 1) / most;
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t column = panels * block / blocks * kPanel;
      const int64_t columns =
          std::min(product.columns, panels * (block + 1) / blocks * kPanel) - column;
      PackPanels(product.right.From(first, column), depth, columns, product.scratch);
      MultiplyPacked({left.data, left.stride, product.scratch, product.out + column,
                      product.out_stride, product.rows, columns, depth, product.adds || turn > 0},
                     depth);
    }
  }
}

}  // namespace rankherd::RANKHERD_ISA
