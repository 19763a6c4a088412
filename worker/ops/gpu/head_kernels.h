// This file has the GPU kernels between the QKV projection and attention. Each block takes one
// token.
#pragma once

#include "worker/ops/gpu/block.h"

namespace rankherd::gpu {

// Halves are the two packs of a head that RoPE pairs with each other.
struct Halves {
  RH_DEVICE Halves Times(const Halves& other, float scale) const {
    const auto product = [&](float a, float b) { return a * scale * b; };
    return {Map(product, first, other.first), Map(product, second, other.second)};
  }

  RH_DEVICE Halves Plus(const Halves& other, float scale = 1) const {
    const auto sum = [&](float a, float b) { return a + scale * b; };
    return {Map(sum, first, other.first), Map(sum, second, other.second)};
  }

  RH_DEVICE float DotWith(const Halves& other) const {
    return Dot(first, other.first) + Dot(second, other.second);
  }

  Pack first;
  Pack second;
};

// HeadInputs has the arguments that forward and backward share. The heads are numbered as in the
// projection: the queries, then the keys, and then the values.
struct HeadInputs {
  // Shared memory has two words for each head that is normalized.
  static constexpr int kMaxNormedHeads = kSharedWords / 2;

  // A head has a rotated section, and may have a plain one after it. Each section is cut in half,
  // and a `column` counts the pairs of the first section in whole packs, and then those of the
  // second.
  constexpr int rotated_pairs() const { return PacksIn(cos.width / 2) * kPack; }
  constexpr int pairs() const { return rotated_pairs() + (dim - cos.width) / 2; }
  RH_DEVICE Array Section(const Array& of, int column) const {
    return column < rotated_pairs() ? of.Columns(0, cos.width)
                                    : of.Columns(cos.width, dim - cos.width);
  }
  RH_DEVICE int InSection(int column) const {
    return column < rotated_pairs() ? column : column - rotated_pairs();
  }
  RH_DEVICE Halves Load(const Array& from, int64_t row, int head, int column) const {
    const Array section = Section(from, column);
    return {section.Half(0).Load(row, head, InSection(column)),
            section.Half(1).Load(row, head, InSection(column))};
  }
  RH_DEVICE void Store(const Halves& x, const Array& to, int64_t row, int head, int column) const {
    const Array section = Section(to, column);
    section.Half(0).Store(row, head, InSection(column), x.first);
    section.Half(1).Store(row, head, InSection(column), x.second);
  }

  RH_DEVICE int rotated_heads() const { return heads + kv_heads; }
  RH_DEVICE Halves NormWeights(int head, int column) const {
    const Halves weights = Load(head < heads ? query_norm : key_norm, 0, 0, column);
    return {Add(weights.first, offset), Add(weights.second, offset)};
  }

  // `direction` is 1, or -1 for the inverse rotation.
  RH_DEVICE Halves Rotated(const Halves& x, int token, int column, float direction) const {
    if (column >= rotated_pairs()) return x;
    const Pack stay = cos.Half(1).Load(token, 0, column);
    const Pack turn = sin.Half(1).Load(token, 0, column);
    return {Map([&](float a, float b, float c, float s) { return a * c - b * s * direction; },
                x.first, x.second, stay, turn),
            Map([&](float a, float b, float c, float s) { return b * c + a * s * direction; },
                x.first, x.second, stay, turn)};
  }

  // Puts each query's and key's inverse RMS into shared[2 * head], and the mean over its elements
  // of `other(head, column)` times the element into the word after that.
  template <class Thread, class Other>
  RH_DEVICE void Measure(const Thread& thread, Other other) const {
    constexpr int kLanes = 8;
    for (int first = 0; first < rotated_heads(); first += thread.count / kLanes) {
      const int head = first + thread.index / kLanes;
      const int end = head < rotated_heads() ? pairs() : 0;
      float squares = 0;
      float along = 0;
      for (int column = thread.index % kLanes * kPack; column < end; column += kLanes * kPack) {
        const Halves x = Load(qkv, thread.block, head, column);
        squares += x.DotWith(x);
        along += x.DotWith(other(head, column));
      }
      squares = ReduceLanes(thread, squares, kLanes);
      along = ReduceLanes(thread, along, kLanes);
      if (end == 0 || thread.index % kLanes > 0) continue;
      thread.shared[2 * head] = 1 / sqrtf(squares / dim + eps);
      thread.shared[2 * head + 1] = along / dim;
    }
    thread.Sync();
  }

  // Backward needs `qkv` only if the norms' weights are defined.
  Array qkv;
  Array query_norm;
  Array key_norm;
  Array cos;
  Array sin;
  int heads;
  int kv_heads;
  int dim;
  float eps;
  float offset;
};

// Normalizes and rotates the queries and keys, and writes all heads to where attention reads them.
struct HeadsForward {
  template <class Thread>
  RH_DEVICE void Run(const Thread& thread) const {
    const int token = thread.block;
    const bool has_norm = in.query_norm.defined();
    if (has_norm) in.Measure(thread, [](int /*head*/, int /*column*/) { return Halves{}; });
    ForHeadColumns(thread, in.qkv.heads, in.pairs(), [&](int head, int column) {
      Halves x = in.Load(in.qkv, token, head, column);
      if (head < in.rotated_heads()) {
        if (has_norm)
          x = x.Times(in.NormWeights(head, column), static_cast<float>(thread.shared[2 * head]));
        x = in.Rotated(x, token, column, 1);
      }
      if (head < in.heads) {
        for (int copy = 0; copy < copies; ++copy)
          in.Store(x, query, (int64_t{token} * copies + copy) * fold + head % fold, head / fold,
                   column);
        return;
      }
      const int kv_head = (head - in.heads) % in.kv_heads;
      const bool is_key = head < in.rotated_heads();
      if (pairs.defined()) in.Store(x, pairs, token, head - in.heads, column);
      if (slots.defined())
        in.Store(x, is_key ? cached_keys : cached_values, slots[token], kv_head, column);
    });
  }

  HeadInputs in;
  // Each token's queries are written `copies` times, with each `fold` heads as consecutive rows.
  Array query;
  int copies;
  int fold;
  // The keys and values go to `pairs`, to the cache's rows at `slots`, or to both.
  Array pairs;
  List<int64_t> slots;
  Array cached_keys;
  Array cached_values;
};

// Writes the projection's gradient to `out`. If `norm_terms` is defined, its two heads get the
// token's terms of the gradients of the two norms' weights.
struct HeadsBackward {
  template <class Thread>
  RH_DEVICE void Run(const Thread& thread) const {
    const int token = thread.block;
    const bool has_norm = in.query_norm.defined();
    const auto weighted = [&](int head, int column) {
      return Unrotated(token, head, column).Times(in.NormWeights(head, column), 1);
    };
    const auto scale_of = [&](int head) { return static_cast<float>(thread.shared[2 * head]); };
    if (has_norm) in.Measure(thread, weighted);
    ForHeadColumns(thread, out.heads, in.pairs(), [&](int head, int column) {
      if (!has_norm || head >= in.rotated_heads())
        return in.Store(Unrotated(token, head, column), out, token, head, column);
      const float scale = scale_of(head);
      const float pull = static_cast<float>(thread.shared[2 * head + 1]) * scale * scale;
      const Halves across =
          weighted(head, column).Plus(in.Load(in.qkv, token, head, column), -pull);
      in.Store(Halves{}.Plus(across, scale), out, token, head, column);
    });
    if (!norm_terms.defined()) return;
    ForHeadColumns(thread, 2, in.pairs(), [&](int norm, int column) {
      const int end = norm == 0 ? in.heads : in.rotated_heads();
      Halves sum = {};
      for (int head = norm * in.heads; head < end; ++head) {
        sum = sum.Plus(in.Load(in.qkv, token, head, column)
                           .Times(Unrotated(token, head, column), scale_of(head)));
      }
      in.Store(sum, norm_terms, token, norm, column);
    });
  }

  // Returns the gradient of a head as it was before RoPE.
  RH_DEVICE Halves Unrotated(int token, int head, int column) const {
    if (head < in.heads) return in.Rotated(in.Load(query, token, head, column), token, column, -1);
    const bool is_key = head < in.rotated_heads();
    const int repeats = key.heads / in.kv_heads;
    const int first = (head - in.heads) % in.kv_heads * repeats;
    Halves sum = {};
    for (int i = first; i < first + repeats; ++i)
      sum = sum.Plus(in.Load(is_key ? key : value, token, i, column));
    return is_key ? in.Rotated(sum, token, column, -1) : sum;
  }

  HeadInputs in;
  // These are the gradients. A KV head's may come in several consecutive heads, which are summed.
  Array query;
  Array key;
  Array value;
  Array out;
  Array norm_terms;
};

}  // namespace rankherd::gpu
