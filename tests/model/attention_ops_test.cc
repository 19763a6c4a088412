// The operations around attention, and paged attention itself.
#include "batch/work_sizes.h"
#include "tests/model/ops_fixture.h"
#include "worker/layers/attention_kernel.h"
#include "worker/ops/paged_attention.h"
#include "worker/ops/rows.h"
#include "worker/ops/to_tensor.h"

namespace rankherd {
namespace {

Rotation RotationBy(const at::Tensor& angles) {
  const at::Tensor cos = angles.cos();
  const at::Tensor sin = angles.sin();
  return {at::cat({cos, cos}, 2), at::cat({-sin, sin}, 2)};
}

// Returns all heads as attention gets them. `norms` is empty, or has the two weights.
at::Tensor PlainHeads(const at::Tensor& qkv, int64_t kv_heads, const Rotation& rotation,
                      at::TensorList norms, float offset = 0) {
  std::vector<at::Tensor> parts =
      qkv.split_with_sizes({qkv.size(1) - 2 * kv_heads, kv_heads, kv_heads}, 1);
  for (const size_t i : {0, 1}) {
    at::Tensor& x = parts[i];
    if (!norms.empty())
      x = x * (x.square().mean(2, /*keepdim=*/true) + 0.01).rsqrt() * (norms[i] + offset);
    const int64_t rotated = rotation.cos.size(2);
    const at::Tensor part = x.slice(2, 0, rotated);
    x = at::cat(
        {part * rotation.cos + part.roll(rotated / 2, 2) * rotation.sin, x.slice(2, rotated)}, 2);
  }
  return at::cat(parts, 1);
}

TEST_P(Ops, HeadsAreNormalizedAndRotatedAndTheirGradientMayComeInParts) {
  for (const auto& [heads, kv_heads, dim, rotated] : {std::tuple(2, 2, 6, 6),
                                                      {6, 2, 40, 40},
                                                      {70, 5, 144, 144},
                                                      {4, 2, 40, 10},
                                                      {2, 1, 64, 48}}) {
    const Rotation rotation = RotationBy(Random({5, 1, rotated / 2}));
    const float offset = rotated < dim ? 1 : 0;
    const auto own = [&](const Inputs& in) {
      ProjectedHeads projected = {
          .qkv = in[0], .kv_heads = kv_heads, .rotation = rotation, .norm = {0.01, offset}};
      if (in.size() > 1)
        std::tie(projected.query_norm, projected.key_norm) = std::tie(in[1], in[2]);
      const auto [query, pairs] = projected.Rotate();
      const auto pullback = [&, kept = projected.ForBackward()](const at::Tensor& gradient) {
        const Inputs parts = gradient.split_with_sizes({heads, kv_heads, kv_heads}, 1);
        const auto halved = [](const at::Tensor& x) { return x.repeat_interleave(2, 1) / 2; };
        return std::vector{kept.Backward({parts[0], halved(parts[1]), halved(parts[2])})};
      };
      return WithPullback(at::cat({query, pairs.flatten(1, 2)}, 1), {in[0]}, pullback);
    };
    const auto plain = [&](const Inputs& in) {
      return PlainHeads(in[0], kv_heads, rotation, at::TensorList(in).slice(1), offset);
    };
    const at::Tensor qkv = Random({5, heads + 2 * kv_heads, dim});
    ExpectSameFunction({qkv}, own, plain);
    ExpectSameFunction({qkv, Random({dim}), Random({dim})}, own, plain);
  }
}

TEST_P(Ops, KeysAndValuesGoToTheirSlotsAndNowhereElse) {
  const ProjectedHeads heads = {Random({3, 6 + 2 * 2, 16}), 2, RotationBy(Random({3, 1, 8}))};
  const at::Tensor truth = PlainHeads(heads.qkv.to(at::kDouble), 2, heads.rotation, {});
  const at::Tensor slots = ToIndex(std::vector{7, 0, 4}, truth.device());
  const at::Tensor cache = at::zeros({2, 2, 9, 16}, Options(type()));
  const at::Tensor queries = heads.RotateForPages({cache[0], cache[1]}, slots, /*copies=*/4);
  ExpectNear(queries, QueriesForPages(truth.slice(1, 0, 6), 2, 4));
  ExpectNear(cache.flatten(0, 1), at::zeros({4, 9, 16}, truth.options())
                                      .index_copy_(1, slots, truth.slice(1, 6).transpose(0, 1)));
}

TEST_P(Ops, RowsAreGatheredRepeatedAndAddedBack) {
  for (const int dim : {6, 32}) {
    const at::Tensor x = Random({9, 5, dim}).narrow(1, 1, 3);
    const at::Tensor lse = Random({3, 9}).to(at::kFloat).t();
    const at::Tensor rows = ToIndex(std::vector{8, 2, 3, 0}, x.device());
    const Inputs taken = GatherRows({{x, rows}, {lse, rows}, {x, {}, 2}, {x, rows, 3}});
    EXPECT_TRUE(taken[0].equal(x.index_select(0, rows)));
    EXPECT_TRUE(taken[1].equal(lse.index_select(0, rows)));
    EXPECT_TRUE(taken[2].equal(x.repeat_interleave(2, 1)));
    EXPECT_TRUE(taken[3].equal(taken[0].repeat_interleave(3, 1)));
    const at::Tensor more = Random({4, 3, dim});
    const at::Tensor truth = x.to(at::kDouble).index_add(0, rows, more.to(at::kDouble));
    AddToRows({{x, rows, more}});
    ExpectNear(x, truth);
  }
}

TEST_P(Ops, AttentionWithinSequencesOfAnyLengthAndItsGradients) {
  const auto check = [](int dim, bool causal, const std::vector<int32_t>& queries,
                        const std::vector<int32_t>& keys, std::optional<int64_t> window = {}) {
    const AttentionKernel kernel(queries, keys, causal, Options().device(), window);
    const auto own = [&](const Inputs& in) {
      const AttentionInputs inputs = {in[0].detach(), in[1].detach(), in[2].detach()};
      const AttentionOutput attended = kernel.Forward(inputs);
      return WithPullback(attended.output, in, [&, inputs, attended](const at::Tensor& gradient) {
        const auto [query, key, value] = kernel.Backward(inputs, attended, gradient);
        return std::vector{query, key, value};
      });
    };
    const auto plain = [&](const Inputs& in) {
      Inputs parts;
      for (size_t i = 1; i < queries.size(); ++i) {
        const auto seen = [&](const at::Tensor& x) {
          return x.slice(0, keys[i - 1], keys[i]).repeat_interleave(2, 1).transpose(0, 1);
        };
        at::Tensor scores =
            in[0].slice(0, queries[i - 1], queries[i]).transpose(0, 1).matmul(seen(in[1]).mT());
        const at::Tensor hidden = at::full_like(scores, -INFINITY);
        const int64_t before = scores.size(2) - scores.size(1);
        if (causal) scores = scores + hidden.triu(before + 1);
        if (window) scores = scores + hidden.tril(before - *window);
        parts.push_back((scores / std::sqrt(dim)).softmax(2).matmul(seen(in[2])).transpose(0, 1));
      }
      return at::cat(parts);
    };
    ExpectSameFunction({Random({queries.back(), 4, dim}), Random({keys.back(), 2, dim}),
                        Random({keys.back(), 2, dim})},
                       own, plain);
  };
  check(6, /*causal=*/true, {0, 1, 26, 227}, {0, 1, 26, 227});
  check(72, /*causal=*/false, {0, 101, 104}, {0, 7, 140});
  check(8, /*causal=*/true, {0, 1, 4, 7, 307, 309}, {0, 70, 142, 214, 583, 585}, /*window=*/70);
  check(6, /*causal=*/true, {0, 40}, {0, 41}, /*window=*/2);
}

TEST_P(Ops, AttentionOverTwoSetsOfKeysMergesIntoThatOverBoth) {
  const at::Tensor scores = Random({7, 3, 10}).to(at::kDouble) * 9;
  const at::Tensor values = Random({10, 20}).to(at::kDouble);
  const auto over = [&](int64_t first, int64_t end) {
    const at::Tensor own = scores.slice(2, first, end);
    return AttentionOutput{own.softmax(2).matmul(values.slice(0, first, end)).to(type()),
                           own.logsumexp(2).to(at::kFloat)};
  };
  const at::Tensor rows = at::arange(6, -1, -1, Options(at::kLong));
  const AttentionOutput all = over(0, 4);
  const AttentionOutput more = over(4, 10);
  MergeAttention(all, rows, {more.output.flip(0), more.lse.flip(0)});
  ExpectNear(all.output, scores.softmax(2).matmul(values));
  ExpectNear(all.lse, scores.logsumexp(2));
}

TEST_P(Ops, AttentionReadsSharedAndPartlyFilledPagesWithinItsWindowAndNothingElse) {
  // Page 0 is never written, and page 4 is shared.
  const std::vector<int32_t> filled = {0, 32, 1, 17, 32, 9};
  const std::vector<int32_t> pages = {4, 3, 5, 4, 1, 0, 2, 0, 0};
  std::vector<int32_t> lengths(pages.size());
  std::ranges::transform(pages, lengths.begin(), [&](int page) { return filled[page]; });
  const PageTable table = {ToTensor(pages, Options(at::kInt)).view({3, 3}),
                           ToTensor(lengths, Options(at::kInt)).view({3, 3})};
  for (const auto& [dim, heads, window] : {std::tuple(6, 2, 99),
                                           {24, 4, 99},
                                           {64, 6, 20},
                                           {128, 14, 99},
                                           {256, 8, 99},
                                           {16, 4, 32},
                                           {8, 2, 1}}) {
    const at::Tensor cache = Random({2, 2, 6, 32, dim});
    for (int page = 0; page < 6; ++page) cache.select(2, page).slice(2, filled[page]).fill_(NAN);
    const at::Tensor query = Random({3, heads, dim});
    const auto attend = [&](const PageTable& given) {
      return PagedAttention(given, 32, heads / 2,
                            window < 99 ? std::optional(window) : std::nullopt)
          .Attend(query, {cache[0].flatten(1, 2), cache[1].flatten(1, 2)});
    };
    const at::Tensor found = attend(table);
    if (dim == 24) {
      const auto widened = [](const at::Tensor& x) { return at::pad(x, {0, kMaxPageVisits / 3}); };
      ExpectNear(attend({widened(table.pages), widened(table.lengths)}), found.to(at::kDouble));
    }
    for (int row = 0; row < 3; ++row) {
      Inputs parts;
      for (int i = 3 * row; i < 3 * row + 3; ++i)
        parts.push_back(cache.select(2, pages[i]).slice(2, 0, lengths[i]).to(at::kDouble));
      const at::Tensor seen = at::cat(parts, 2).slice(2, -window).repeat_interleave(heads / 2, 1);
      const at::Tensor scores = query[row].to(at::kDouble).unsqueeze(1).matmul(seen[0].mT());
      ExpectNear(found[row], (scores / std::sqrt(dim)).softmax(2).matmul(seen[1]).squeeze(1));
    }
  }
}

}  // namespace
}  // namespace rankherd
