// This file has the GPU kernel for decoding with a gated delta net. It updates the states in place.
#pragma once

#include "worker/ops/gpu/block.h"

namespace rankherd::gpu {

// Each block takes one value head of one sequence. The columns of a state are independent, so each
// thread has its own, and neighbouring threads read neighbouring elements.
struct DeltaStep {
  template <class Thread>
  RH_DEVICE void Run(const Thread& thread) const {
    const int row = thread.block / value.heads;
    const int head = thread.block % value.heads;
    const int key_head = head / (value.heads / key.heads);
    const int64_t own = int64_t{head} * (states.rows / value.heads) + slots[row];
    const float decay = decays.Get(row, 0, head);
    for (int column = thread.index; column < value.width; column += thread.count) {
      float recalled = 0;
      for (int i = 0; i < key.width; ++i)
        recalled += key.Get(row, key_head, i) * states.Get(own, i, column);
      const float change =
          (value.Get(row, head, column) - decay * recalled) * betas.Get(row, 0, head);
      float sum = 0;
      for (int i = 0; i < key.width; ++i) {
        const float next = decay * states.Get(own, i, column) + key.Get(row, key_head, i) * change;
        states.Set(own, i, column, next);
        sum += query.Get(row, key_head, i) * next;
      }
      out.Set(row, head, column, sum);
    }
  }

  Array states;  // [value heads * slots, key_dim, value_dim]
  List<int64_t> slots;
  Array query;
  Array key;
  Array value;
  // Both are [rows, value heads].
  Array betas;
  Array decays;
  Array out;
};

}  // namespace rankherd::gpu
