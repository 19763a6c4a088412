// Each operation, as each processor runs it, against plain ATen in double precision.
#include <torch/csrc/autograd/autograd.h>

#include <numeric>

#include "batch/work_sizes.h"
#include "tests/model/fixtures.h"
#include "worker/ops/paged_attention.h"
#include "worker/ops/pointwise.h"
#include "worker/ops/softmax.h"

namespace rankherd {
namespace {

class Ops : public OnProcessor<at::ScalarType> {
 protected:
  using Inputs = std::vector<at::Tensor>;
  using Function = std::function<at::Tensor(const Inputs&)>;

  Ops() { at::manual_seed(0); }

  static at::ScalarType type() { return std::get<0>(GetParam()); }
  static at::Tensor Random(at::IntArrayRef shape) { return at::randn(shape).to(Options(type())); }

  // Relative to the largest element: a few roundings of the type.
  static void ExpectNear(const at::Tensor& found, const at::Tensor& truth) {
    ASSERT_EQ(found.sizes(), truth.sizes());
    const double tolerance = found.scalar_type() == at::kBFloat16 ? 0x1p-6 : 0x1p-19;
    EXPECT_LE((found.to(at::kDouble) - truth).abs().max().item<double>(),
              tolerance * truth.abs().max().item<double>());
  }

  // The value, and the gradient of each input, whether autograd gets that or it is added in place.
  static void ExpectSameFunction(const Inputs& inputs, const Function& own, const Function& plain) {
    Inputs narrow;
    Inputs wide;
    for (const at::Tensor& input : inputs) {
      narrow.push_back(input.detach().requires_grad_());
      narrow.back().mutable_grad() = at::zeros_like(input, at::kFloat);
      wide.push_back(input.to(at::kDouble).requires_grad_());
    }
    const at::Tensor found = own(narrow);
    const at::Tensor truth = plain(wide);
    ExpectNear(found, truth);
    const at::Tensor seed = Random(truth.sizes());
    const Inputs gradients = torch::autograd::grad({found}, narrow, {seed}, /*retain_graph=*/false,
                                                   /*create_graph=*/false, /*allow_unused=*/true);
    const Inputs true_gradients = torch::autograd::grad({truth}, wide, {seed.to(at::kDouble)});
    for (size_t i = 0; i < inputs.size(); ++i) {
      ExpectNear(gradients[i].defined() ? gradients[i] : narrow[i].grad().to(type()),
                 true_gradients[i]);
    }
  }

  Dice dice_{0};
};

TEST_P(Ops, ALinearLayerOfAnyShape) {
  const auto check = [](int rows, int depth, int columns) {
    SCOPED_TRACE(absl::StrCat(rows, " x ", depth, " x ", columns));
    ExpectSameFunction(
        {Random({rows, depth}), Random({columns, depth}), Random({columns})},
        [](const Inputs& in) { return Linear(Operand::Kept(in[0]), in[1], in[2]); },
        [](const Inputs& in) { return at::linear(in[0], in[1], in[2]); });
  };
  for (int round = 0; round < 40; ++round)
    check(dice_.Roll(1, 140), dice_.Roll(1, 100), dice_.Roll(3, 200));
  check(1, 1, 3);
  check(128, 64, 1024);
  check(300, 200, 300);
}

TEST_P(Ops, ALinearLayerForEachRunOfRowsOfWhichSomeAreEmpty) {
  for (int round = 0; round < 20; ++round) {
    std::vector<int64_t> runs(dice_.Roll(1, 6));
    for (int64_t& run : runs) run = int64_t{dice_.Roll(0, 1)} * dice_.Roll(1, 40);
    runs[round % runs.size()] += 3;
    // Multiples of 8 are for the grouped kernel.
    const int64_t unit = 7 + round % 2;
    const int64_t depth = unit * dice_.Roll(1, 6);
    const int64_t columns = unit * dice_.Roll(1, 6);
    const auto plain = [&](const Inputs& in) {
      Inputs parts = in[0].split_with_sizes(runs);
      for (int64_t run = 0; run < std::ssize(runs); ++run)
        parts[run] = at::linear(parts[run], in[1].narrow(0, run * columns, columns));
      return at::cat(parts);
    };
    ExpectSameFunction(
        {Random({std::reduce(runs.begin(), runs.end()), depth}),
         Random({std::ssize(runs) * columns, depth})},
        [&](const Inputs& in) { return GroupedLinear(Operand::Kept(in[0]), in[1], runs); }, plain);
  }
}

TEST_P(Ops, AProductIsAddedToAnFp32Sum) {
  const at::Tensor sum = at::ones({5000, 40}, Options());
  const at::Tensor left = Random({120, 5000}).t();
  const at::Tensor right = Random({120, 40});
  AddMatmul(sum, left, right);
  ExpectNear(sum.to(type()), 1 + left.to(at::kDouble).mm(right.to(at::kDouble)));
}

TEST_P(Ops, OnAGpuLogitsAndTermsOfAGradientAreNotRoundedToBf16) {
  if (device_name() == "cpu") GTEST_SKIP() << "a CPU has no such product";
  const at::Tensor left = Random({64, 48}).t();
  const at::Tensor right = Random({64, 40});
  const at::Tensor truth = left.to(at::kDouble).mm(right.to(at::kDouble));
  const at::Tensor sum = at::ones({48, 40}, Options());
  AddMatmul(sum, left, right);
  // bf16 would be off by about 2e-3.
  for (const at::Tensor& found : {MatmulToFp32(left, right), sum - 1})
    EXPECT_LT(((found - truth).norm() / truth.norm()).item<double>(), 1e-5);
}

TEST_P(Ops, ARowsProductHasTheSameBitsInAnyBatch) {
  if (CpuKernelsFor(Random({1})) == nullptr) GTEST_SKIP() << "BLAS does not promise that";
  const at::Tensor x = Random({kMaxSkinnyRows, 70});
  const at::Tensor weight = Random({50, 70}).t();
  const at::Tensor all = Matmul(x, weight);
  for (const int rows : {1, 9, 33})
    EXPECT_TRUE(Matmul(x.narrow(0, 5, rows), weight).equal(all.narrow(0, 5, rows)));
}

TEST_P(Ops, TheNormOfTokensAndOfSomeOfTheirHeads) {
  for (const int width : {3, 16, 27, 576}) {
    for (const at::Tensor& x : {Random({150, width}), Random({70, 5, width}).narrow(1, 1, 3)}) {
      ExpectSameFunction(
          {x, Random({width})}, [](const Inputs& in) { return RmsNorm(in[0], in[1], 0.01).value; },
          [](const Inputs& in) {
            return in[0] * (in[0].square().mean(-1, /*keepdim=*/true) + 0.01).rsqrt() * in[1];
          });
    }
  }
}

TEST_P(Ops, TheActivationAlsoFarFromZero) {
  for (const auto& [width, scale] : {std::pair(5, 1), {48, 3}, {37, 200}}) {
    ExpectSameFunction(
        {Random({9, 2 * width}) * scale}, [](const Inputs& in) { return Swiglu(in[0]).value; },
        [](const Inputs& in) { return at::silu(in[0].chunk(2, 1)[0]) * in[0].chunk(2, 1)[1]; });
  }
}

TEST_P(Ops, TheRotationOfSomeOfTheHeads) {
  for (const int half : {3, 20, 32}) {
    const at::Tensor angles = Random({11, 1, half});
    const at::Tensor cos = angles.cos();
    const at::Tensor sin = angles.sin();
    const Rotation rotation = {at::cat({cos, cos}, 2), at::cat({-sin, sin}, 2)};
    ExpectSameFunction(
        {Random({11, 7, 2 * half}).narrow(1, 2, 4)},
        [&](const Inputs& in) { return rotation.Apply(in[0]); },
        [&](const Inputs& in) {
          const Inputs x = in[0].chunk(2, 2);
          return at::cat({x[0] * cos - x[1] * sin, x[1] * cos + x[0] * sin}, 2);
        });
  }
}

TEST_P(Ops, TheSoftmaxLosesNoDigitsToLargeLogitsOrToPadding) {
  for (const int vocab : {3, 1000, 49157}) {
    const at::Tensor logits = Random({4, vocab}).to(at::kFloat) * 3 + 5000;
    logits.select(1, 1).fill_(-1e30);
    const at::Tensor truth = logits.to(at::kDouble).log_softmax(1);
    const Softmax softmax = Softmax::Of(logits, /*with_entropy=*/true);
    ExpectNear((logits - softmax.peak - softmax.lse).slice(1, 2), truth.slice(1, 2));
    ExpectNear(softmax.entropy, -(truth.exp() * truth).sum(1, /*keepdim=*/true));
    ExpectNear(ToProbabilities(logits.clone()), truth.exp());
    const at::Tensor factors = at::randn({2, 4, 1}).to(Options());
    ExpectNear(softmax.Weigh(logits, factors[0], factors[1]),
               truth.exp() * (factors[0] + factors[1] * truth));
  }
}

TEST_P(Ops, ALogitThatIsNotFiniteSpoilsItsRowAndNoOther) {
  for (const float poison : {NAN, INFINITY}) {
    const at::Tensor logits = at::zeros({2, 41}, Options());
    logits[0][40].fill_(poison);
    const at::Tensor probs = ToProbabilities(logits);
    EXPECT_TRUE(probs[0].isnan().all().item<bool>());
    EXPECT_TRUE(probs[1].isfinite().all().item<bool>());
  }
}

TEST_P(Ops, AttentionReadsSharedAndPartlyFilledPagesAndNothingElse) {
  // Page 0 is never written, and page 4 is shared.
  const std::vector<int32_t> filled = {0, 32, 1, 17, 32, 9};
  const std::vector<int32_t> pages = {4, 3, 5, 4, 1, 0, 2, 0, 0};
  std::vector<int32_t> lengths(pages.size());
  std::ranges::transform(pages, lengths.begin(), [&](int page) { return filled[page]; });
  const PageTable table = {ToTensor(pages, Options(at::kInt)).view({3, 3}),
                           ToTensor(lengths, Options(at::kInt)).view({3, 3})};
  for (const auto& [dim, heads] : {std::pair(6, 2), {24, 4}, {64, 6}, {128, 14}}) {
    const at::Tensor cache = Random({2, 2, 6, 32, dim});
    for (int page = 0; page < 6; ++page) cache.select(2, page).slice(2, filled[page]).fill_(NAN);
    const at::Tensor query = Random({3, heads, dim});
    const at::Tensor found = AttendToPages(query, cache[0], cache[1], table);
    if (dim == 24) {
      const auto widened = [](const at::Tensor& x) { return at::pad(x, {0, kMaxPageVisits / 3}); };
      ExpectNear(
          AttendToPages(query, cache[0], cache[1], {widened(table.pages), widened(table.lengths)}),
          found.to(at::kDouble));
    }
    for (int row = 0; row < 3; ++row) {
      Inputs parts;
      for (int i = 3 * row; i < 3 * row + 3; ++i)
        parts.push_back(cache.select(2, pages[i]).slice(2, 0, lengths[i]).to(at::kDouble));
      const at::Tensor seen = at::cat(parts, 2).repeat_interleave(heads / 2, 1);
      const at::Tensor scores = query[row].to(at::kDouble).unsqueeze(1).matmul(seen[0].mT());
      ExpectNear(found[row], (scores / std::sqrt(dim)).softmax(2).matmul(seen[1]).squeeze(1));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Ops,
                         testing::Combine(testing::Values(at::kFloat, at::kBFloat16),
                                          testing::Values("avx512", "avx2", "aten", "cuda:0")),
                         [](const auto& test) {
                           return absl::StrCat(c10::toString(std::get<0>(test.param)), "_",
                                               std::get<1>(test.param).substr(0, 4));
                         });

}  // namespace
}  // namespace rankherd
