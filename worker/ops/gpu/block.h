// This file defines how the threads of one block work together.
//
// A kernel is a struct of arguments with a member template `Run(const Thread& thread)`. A Thread
// has these members, which entry.cu defines for a GPU and the tests define for the host:
//
//   block, index, count   CUDA's blockIdx.x, threadIdx.x and blockDim.x
//   shared                kSharedWords doubles of the block's shared memory
//   Sync()                __syncthreads()
//   Xor(value, mask)      __shfl_xor_sync(), which all threads of a warp must call
//
// No kernel uses atomics, so each gives the same bits in every run.
#pragma once

#include "worker/ops/gpu/array.h"

namespace rankherd::gpu {

inline constexpr int kWarp = 32;
inline constexpr int kMaxThreads = 512;
inline constexpr int kSharedWords = 512;

struct Plus {
  template <class T>
  RH_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Larger {
  template <class T>
  RH_DEVICE T operator()(T a, T b) const {
    return a < b ? b : a;
  }
};

// Combines the values of each `lanes` neighbouring threads, where `lanes` is a power of two.
template <class Thread, class T, class Combine = Plus>
RH_DEVICE T ReduceLanes(const Thread& thread, T value, int lanes = kWarp, Combine combine = {}) {
  for (int mask = lanes / 2; mask > 0; mask /= 2) value = combine(value, thread.Xor(value, mask));
  return value;
}

// Combines the values of all threads, and gives each the same result. It overwrites shared memory.
template <class Thread, class T, class Combine = Plus>
RH_DEVICE T ReduceBlock(const Thread& thread, T value, Combine combine = {}) {
  value = ReduceLanes(thread, value, kWarp, combine);
  if (thread.index % kWarp == 0) thread.shared[thread.index / kWarp] = value;
  thread.Sync();
  value = static_cast<T>(thread.shared[0]);
  for (int warp = 1; warp < thread.count / kWarp; ++warp)
    value = combine(value, static_cast<T>(thread.shared[warp]));
  thread.Sync();
  return value;
}

// Divides the packs of `width` elements among the threads, and calls `visit(column)` for each.
template <class Thread, class Visitor>
RH_DEVICE void ForColumns(const Thread& thread, int width, Visitor visit) {
  for (int column = thread.index * kPack; column < width; column += thread.count * kPack)
    visit(column);
}

// Does the same for several heads, and calls `visit(head, column)`.
template <class Thread, class Visitor>
RH_DEVICE void ForHeadColumns(const Thread& thread, int heads, int width, Visitor visit) {
  const int packs = PacksIn(width);
  for (int item = thread.index; item < heads * packs; item += thread.count)
    visit(item / packs, item % packs * kPack);
}

}  // namespace rankherd::gpu
