// This file has the GPU kernels that surround FlashAttention. They move its inputs and gradients,
// and merge its results over different keys. A log-sum-exp is an array of width 1.
#pragma once

#include "worker/ops/gpu/block.h"

namespace rankherd::gpu {

// Runs several gathers or scatters in one launch. Each block moves one row.
struct MoveRows {
  static constexpr int kMaxMoves = 8;

  struct Move {
    Array from;
    Array to;
    // If this is undefined, each row goes to the row with the same number.
    List<int64_t> rows;
    // The first block that belongs to a later move.
    int end = 0;
  };

  template <class Thread>
  RH_DEVICE void Run(const Thread& thread) const {
    int which = 0;
    while (thread.block >= moves[which].end) ++which;
    const Move& move = moves[which];
    const int own = thread.block - (which == 0 ? 0 : moves[which - 1].end);
    const int64_t listed = move.rows.defined() ? move.rows[own] : own;
    const int repeats = move.to.heads / move.from.heads;
    ForHeadColumns(thread, move.to.heads, move.to.width, [&](int head, int column) {
      const Pack values = move.from.Load(adds ? own : listed, head / repeats, column);
      move.to.Store(adds ? listed : own, head, column,
                    adds ? Add(values, move.to.Load(listed, head, column)) : values);
    });
  }

  std::array<Move, kMaxMoves> moves;
  // If this is set, `rows` lists distinct rows of `to`, which are added to. Otherwise it lists rows
  // of `from`.
  bool adds;
};

// Each block merges one row of `more` into the row of `all` that `rows` gives.
struct MergePass {
  template <class Thread>
  RH_DEVICE void Run(const Thread& thread) const {
    const int own = thread.block;
    const int64_t row = rows[own];
    ForHeadColumns(thread, all.heads, all.width, [&](int head, int column) {
      const float share = 1 / (1 + expf(all_lse.Get(row, head, 0) - more_lse.Get(own, head, 0)));
      all.Store(row, head, column,
                Map([&](float a, float b) { return a + (b - a) * share; },
                    all.Load(row, head, column), more.Load(own, head, column)));
    });
    thread.Sync();
    for (int head = thread.index; head < all.heads; head += thread.count) {
      const float a = all_lse.Get(row, head, 0);
      const float b = more_lse.Get(own, head, 0);
      all_lse.Set(row, head, 0, fmaxf(a, b) + log1pf(expf(-fabsf(a - b))));
    }
  }

  Array all;
  Array all_lse;
  List<int64_t> rows;
  Array more;
  Array more_lse;
};

// Each block merges the results of one sequence's entries in the page table. `parts` and `lse` have
// a row for each entry and each query head of a GQA group, and a head for each KV head.
struct MergePages {
  template <class Thread>
  RH_DEVICE void Run(const Thread& thread) const {
    const int fold = out.heads / parts.heads;
    ForHeadColumns(thread, out.heads, out.width, [&](int head, int column) {
      float peak = -INFINITY;
      float total = 0;
      Pack sum = {};
      for (int entry = thread.block * entries; entry < (thread.block + 1) * entries; ++entry) {
        if (lengths[entry] == 0) continue;
        const int row = entry * fold + head % fold;
        const float own = lse.Get(row, head / fold, 0);
        const float next_peak = fmaxf(peak, own);
        const float kept = expf(peak - next_peak);
        const float weight = expf(own - next_peak);
        sum = Map([&](float a, float b) { return a * kept + b * weight; }, sum,
                  parts.Load(row, head / fold, column));
        total = total * kept + weight;
        peak = next_peak;
      }
      out.Store(thread.block, head, column, Map([&](float a) { return a / total; }, sum));
    });
  }

  Array parts;
  Array lse;
  List<int32_t> lengths;
  // The number of entries for each sequence.
  int entries;
  Array out;
};

}  // namespace rankherd::gpu
