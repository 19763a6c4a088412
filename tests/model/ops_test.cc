// Matmuls, norms, activations and the softmax.
#include <numeric>

#include "tests/model/ops_fixture.h"
#include "worker/ops/grouped_matmul.h"
#include "worker/ops/kernel_trials.h"
#include "worker/ops/norm.h"
#include "worker/ops/pointwise.h"
#include "worker/ops/softmax.h"
#include "worker/ops/to_tensor.h"

namespace rankherd {
namespace {

at::Tensor PlainNorm(const at::Tensor& x, const at::Tensor& weight) {
  return x * (x.square().mean(-1, /*keepdim=*/true) + 0.01).rsqrt() * weight;
}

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
  check(131, 701, 193);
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
    const int64_t used = std::reduce(runs.begin(), runs.end());
    const int64_t unused = dice_.Roll(0, 1) * 5;
    const auto plain = [&](const Inputs& in) {
      Inputs parts = in[0].narrow(0, 0, used).split_with_sizes(runs);
      for (int64_t run = 0; run < std::ssize(runs); ++run)
        parts[run] = at::linear(parts[run], in[1].narrow(0, run * columns, columns));
      parts.push_back(at::zeros({unused, columns}, in[0].options()));
      return at::cat(parts);
    };
    const Runs of_rows(ToIndex(runs, Options().device()), used + unused);
    ExpectSameFunction(
        {Random({used + unused, depth}), Random({std::ssize(runs) * columns, depth})},
        [&](const Inputs& in) { return GroupedLinear(Operand::Kept(in[0]), in[1], of_rows); },
        plain);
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
          {x, Random({width})},
          [](const Inputs& in) { return RmsNorm(in[0], in[1], {0.01}).value; },
          [](const Inputs& in) { return PlainNorm(in[0], in[1]); });
      ExpectSameFunction(
          {x, Random({width})},
          [](const Inputs& in) { return RmsNorm(in[0], in[1], {0.01, /*offset=*/1}).value; },
          [](const Inputs& in) { return PlainNorm(in[0], in[1] + 1); });
    }
  }
}

TEST_P(Ops, TheResidualConnectionAndTheNormAfterIt) {
  for (const auto& [rows, width] : {std::pair(1, 5), {35, 24}, {17, 4203}}) {
    ExpectSameFunction(
        {Random({rows, width}), Random({rows, width}), Random({width})},
        [](const Inputs& in) {
          const auto [sum, normed] = AddAndNorm({in[0], in[1]}, in[2], {0.01});
          EXPECT_TRUE(normed.recompute().equal(normed.value));
          return at::cat({sum, normed.value});
        },
        [](const Inputs& in) { return at::cat({in[0] + in[1], PlainNorm(in[0] + in[1], in[2])}); });
  }
}

TEST_P(Ops, TheActivationAlsoFarFromZero) {
  for (const auto& [width, scale] : {std::pair(5, 1), {48, 3}, {37, 200}}) {
    ExpectSameFunction(
        {Random({9, 2 * width}) * scale}, [](const Inputs& in) { return Swiglu(in[0]).value; },
        [](const Inputs& in) { return at::silu(in[0].chunk(2, 1)[0]) * in[0].chunk(2, 1)[1]; });
    ExpectSameFunction(
        {Random({9, 2 * width}) * scale}, [](const Inputs& in) { return Geglu(in[0]).value; },
        [](const Inputs& in) {
          return at::gelu(in[0].chunk(2, 1)[0], "tanh") * in[0].chunk(2, 1)[1];
        });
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
    const at::Tensor targets =
        ToIndex(std::vector{0, 2, vocab - 1, 2 * vocab / 3}, logits.device());
    const at::Tensor summary = SummarizeSoftmax(logits, targets, /*with_entropy=*/true);
    const Inputs found = summary.chunk(kSummaryColumns, 1);
    ExpectNear((logits - found[kPeak] - found[kLse]).slice(1, 2), truth.slice(1, 2));
    ExpectNear(found[kEntropy], -(truth.exp() * truth).sum(1, /*keepdim=*/true));
    ExpectNear(found[kTargetLogProb], truth.gather(1, targets.unsqueeze(1)));
    ExpectNear(ToProbabilities(logits.clone()), truth.exp());
    const at::Tensor factors = at::randn({4, 3}).to(Options());
    const Inputs factor = factors.to(at::kDouble).chunk(3, 1);
    ExpectNear(SoftmaxGradient(logits, targets, summary, factors, type()),
               (truth.exp() * (factor[0] + factor[1] * truth))
                   .scatter_add(1, targets.unsqueeze(1), factor[2]));
  }
}

TEST_P(Ops, ALogitThatIsNotFiniteSpoilsItsRowAndNoOther) {
  for (const float poison : {NAN, INFINITY}) {
    const at::Tensor logits = at::zeros({2, 41}, Options());
    logits[0][40].fill_(poison);
    const at::Tensor summary = SummarizeSoftmax(logits, at::zeros({2}, Options(at::kLong)), true);
    EXPECT_TRUE(summary[0][kTargetLogProb].isnan().item<bool>());
    EXPECT_TRUE(summary[1].isfinite().all().item<bool>());
    const at::Tensor probs = ToProbabilities(logits);
    EXPECT_TRUE(probs[0].isnan().all().item<bool>());
    EXPECT_TRUE(probs[1].isfinite().all().item<bool>());
  }
}

class Trials : public Ops {};

TEST_P(Trials, TheyLaunchEveryKernelAndNoticeAnyThatIsWrong) {
  static size_t spoiled;
  // The spoiled kernel misses its last block.
  static constexpr gpu::Launcher kFaulty = {
      at::kCPU, [](const gpu::Kernel& kernel, gpu::Grid grid) {
        gpu::RunOnHost(kernel, {grid.blocks - (kernel.index() == spoiled ? 1 : 0), grid.threads});
      }};
  ThisProcessor().gpu_kernels = &kFaulty;
  // In this mode, ATen fills each new tensor with NaN.
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/true);
  const std::vector<KernelTrial> trials = KernelTrials(Options(type()));
  for (spoiled = 0; spoiled <= std::variant_size_v<gpu::Kernel>; ++spoiled) {
    absl::Status status;
    for (const KernelTrial& trial : trials) status.Update(CompareWithAten(trial));
    EXPECT_EQ(status.ok(), spoiled == std::variant_size_v<gpu::Kernel>) << spoiled << status;
  }
  at::globalContext().setDeterministicAlgorithms(false, /*warn_only=*/false);
}

INSTANTIATE_TEST_SUITE_P(Each, Trials,
                         testing::Combine(testing::Values(at::kFloat, at::kBFloat16),
                                          testing::Values("host")));

INSTANTIATE_TEST_SUITE_P(Each, Ops,
                         testing::Combine(testing::Values(at::kFloat, at::kBFloat16),
                                          testing::Values("avx512", "avx2", "aten", "host",
                                                          "cuda:0", "cuda_aten")),
                         [](const auto& test) {
                           const std::string& name = std::get<1>(test.param);
                           return absl::StrCat(c10::toString(std::get<0>(test.param)), "_",
                                               name.substr(0, name.find(':')));
                         });

}  // namespace
}  // namespace rankherd
