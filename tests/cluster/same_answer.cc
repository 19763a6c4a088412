#include "tests/cluster/same_answer.h"

#include <cmath>
#include <iostream>
#include <numeric>

#include "tests/cluster/case_journal.h"

namespace rankherd {
namespace {

using ::testing::FloatNear;
using ::testing::Pointwise;

constexpr double kTolerance = 1e-4;
constexpr double kFloor = 1e-3;

double NormOf(const Tensors& tensors) {
  double squares = 0;
  for (const auto& [name, values] : tensors)
    squares += std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
  return std::sqrt(squares);
}

}  // namespace

void ExpectSameGradient(const Tensors& found, const Tensors& truth) {
  const auto [error, name] = WorstError(found, truth, kFloor);
  EXPECT_LT(error, kTolerance) << name;
  static double worst = 0;
  if (error > std::exchange(worst, std::max(worst, error)))
    std::cout << "the largest error so far is " << error << ", in " << name << "\n";
}

void ExpectSame(const Findings& found, const Findings& truth) {
  ExpectSameGradient(found.gradient, truth.gradient);
  EXPECT_THAT(found.logprobs, Pointwise(FloatNear(1e-4), truth.logprobs));
  EXPECT_NEAR(found.policy_loss, truth.policy_loss, 1e-5);
  EXPECT_NEAR(found.entropy, truth.entropy, 1e-4);
}

void ExpectAsOneRank(const std::string& model, const Layout& layout,
                     const std::vector<Samples>& batches) {
  RunCase(model + ", " + Describe(layout), [&] {
    const auto run = [&](const Layout& used) {
      Trial trial(Fixture(model), used);
      std::vector<Findings> findings;
      findings.reserve(batches.size());
      for (const Samples& samples : batches) findings.push_back(trial.Backward(samples));
      return findings;
    };
    const std::vector<Findings> truth = run({});
    const std::vector<Findings> found = run(layout);
    for (size_t i = 0; i < batches.size(); ++i) {
      SCOPED_TRACE(absl::StrCat("batch ", i));
      ExpectSame(found[i], truth[i]);
    }
  });
}

Samples OneOfLength(Dice& dice, int length) {
  Samples samples;
  const int prompt = dice.Roll(1, length);
  samples.AddGroup(dice, prompt, {length - prompt + 1});
  return samples;
}

Samples Ragged(Dice& dice, int count, int longest) {
  Samples samples;
  while (count > 0) {
    std::vector<int> lengths(dice.Roll(1, std::min(count, 4)));
    for (int& length : lengths) length = dice.Roll(1, longest);
    samples.AddGroup(dice, dice.Roll(1, longest), lengths);
    count -= static_cast<int>(lengths.size());
  }
  return samples;
}

void ExpectAsTransformers(const std::string& model, const Layout& layout) {
  RunCase(model + ", " + Describe(layout), [&] {
    const nlohmann::json expected = ValueOrThrow(ReadJsonObject(Fixture(model) / "expected.json"));
    const auto logprobs = expected["logprobs"].get<std::vector<float>>();
    const Tensors truth = ReadTensors(Fixture(model) / "gradients");
    Trial trial(Fixture(model), layout);
    const Findings found = trial.Backward(Samples::OfFixture(model));
    ExpectSameGradient(found.gradient, truth);
    EXPECT_THAT(found.logprobs, Pointwise(FloatNear(1e-4), logprobs));
    EXPECT_NEAR(found.entropy, expected["entropy"], 1e-4);
    EXPECT_NEAR(trial.Update() / NormOf(truth), 1, 1e-5);
    EXPECT_THAT(trial.ReferenceLogProbs(Samples::OfFixture(model)),
                Pointwise(FloatNear(1e-4), logprobs));
  });
}

void ExpectCloseInBf16(const fs::path& model, const Layout& layout, Samples& samples) {
  RunCase(model.filename().string() + ", " + Describe(layout), [&] {
    // A token's gradient jumps at the edge of the clip, and any rounding may put it on either side.
    samples.ForgetOldLogProbs();
    const Tensors truth = Trial(model, {}).Backward(samples).gradient;
    const auto error = [&](Layout used) {
      used.bf16 = true;
      return WorstError(Trial(model, used).Backward(samples).gradient, truth, 0.1).first;
    };
    const double alone = error({});
    const double sharded = error(layout);
    std::cout << model.filename() << " in bf16: " << alone << " on one rank, " << sharded
              << " sharded\n";
    EXPECT_LT(sharded, 2 * alone) << model;
    EXPECT_LT(sharded, 0.1) << model;
  });
}

// ZeRO needs replicas, and sequence parallelism needs tensor parallelism.
const std::vector<void (*)(Layout&)>& Techniques() {
  static const std::vector<void (*)(Layout&)> techniques = {
      [](Layout& layout) { layout.mesh.dp = 2; },
      [](Layout& layout) { layout.mesh.dp = 2, layout.mesh.zero = 1; },
      [](Layout& layout) { layout.mesh.dp = 2, layout.mesh.zero = 2; },
      [](Layout& layout) { layout.mesh.dp = 2, layout.mesh.zero = 3; },
      [](Layout& layout) { layout.mesh.tp = 2; },
      [](Layout& layout) { layout.mesh.tp = 2, layout.mesh.sp = true; },
      [](Layout& layout) { layout.mesh.cp = 2; },
      [](Layout& layout) { layout.recompute = true; },
      [](Layout& layout) { layout.token_budget = 20; },
  };
  return techniques;
}

}  // namespace rankherd
