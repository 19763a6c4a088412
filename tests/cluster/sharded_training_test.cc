// The layout never changes the answer: real ranks against transformers, and against one rank.
#include <iostream>
#include <numeric>
#include <set>

#include "common/process.h"
#include "tests/cluster/trial.h"

namespace rankherd {
namespace {

using ::testing::FloatNear;
using ::testing::Pointwise;

constexpr double kTolerance = 1e-4;
constexpr double kFloor = 1e-3;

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

// Each batch in that layout against the same on one rank, in one micro-batch.
void ExpectAsOneRank(const std::string& model, const Layout& layout,
                     const std::vector<Samples>& batches) {
  SCOPED_TRACE(model + ", " + Describe(layout));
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
}

// One sample that is `length` tokens long as the model sees it.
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

double NormOf(const Tensors& tensors) {
  double squares = 0;
  for (const auto& [name, values] : tensors)
    squares += std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
  return std::sqrt(squares);
}

void ExpectAsTransformers(const std::string& model, const Layout& layout) {
  SCOPED_TRACE(model + ", " + Describe(layout));
  const nlohmann::json expected = ValueOrThrow(ReadJsonObject(Fixture(model) / "expected.json"));
  const auto logprobs = expected["logprobs"].get<std::vector<float>>();
  const Tensors truth = ReadTensors(Fixture(model) / "gradients");
  Trial trial(Fixture(model), layout);
  const Findings found = trial.Backward(Samples::OfFixture());
  ExpectSameGradient(found.gradient, truth);
  EXPECT_THAT(found.logprobs, Pointwise(FloatNear(1e-4), logprobs));
  EXPECT_NEAR(found.entropy, expected["entropy"], 1e-4);
  EXPECT_NEAR(trial.Update() / NormOf(truth), 1, 1e-5);
  EXPECT_THAT(trial.ReferenceLogProbs(Samples::OfFixture()), Pointwise(FloatNear(1e-4), logprobs));
}

// ZeRO needs replicas, and sequence parallelism needs tensor parallelism.
const std::vector<void (*)(Layout&)> kTechniques = {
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
const std::vector<std::string> kModels = {"llama", "qwen2", "qwen3", "wide"};
constexpr Layout kEverything = {{.dp = 2, .cp = 2, .tp = 2, .sp = true, .zero = 3}, true, 40};

TEST(InMeshTraining, EachTechniqueAloneAndEachPairGivesTheGradientOfTransformers) {
  std::set<std::string> tried;
  for (size_t first = 0; first < kTechniques.size(); ++first) {
    for (size_t second = first; second < kTechniques.size(); ++second) {
      Layout layout;
      kTechniques[first](layout);
      kTechniques[second](layout);
      if (tried.insert(Describe(layout)).second)
        ExpectAsTransformers(kModels[tried.size() % kModels.size()], layout);
    }
  }
  EXPECT_EQ(tried.size(), 38);
}

TEST(InMeshTraining, AllTechniquesTogetherGiveItForEveryArchitecture) {
  for (const std::string& model : kModels) ExpectAsTransformers(model, kEverything);
}

TEST(InMeshTraining, KvHeadsAreReplicatedAndSizesPaddedWhereTheyDoNotDivide) {
  ExpectAsTransformers("wide", {{.tp = 8}});
  ExpectAsTransformers("llama", {{.cp = 3, .tp = 4, .sp = true, .zero = 2}});
}

TEST(InMeshTraining, ThereMayBeFewerSamplesAndTokensThanRanks) {
  Dice dice(0);
  std::vector<Samples> batches;
  batches.push_back(OneOfLength(dice, 1));
  for (int count = 1; count <= 3; ++count) batches.push_back(Ragged(dice, count, 9));
  ExpectAsOneRank("wide", kEverything, batches);
}

TEST(InMeshTraining, RandomLayoutsAgreeWithOneRankOnRandomBatches) {
  const int seeds = std::stoi(GetEnv("RANKHERD_LAYOUTS").value_or("10"));
  for (int seed = 0; seed < seeds; ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Dice dice(seed);
    Layout layout;
    layout.mesh.tp = 1 << dice.Roll(0, 2);
    layout.mesh.cp = dice.Roll(1, std::min(5, 12 / layout.mesh.tp));
    layout.mesh.dp = dice.Roll(1, std::min(5, 12 / layout.mesh.ranks()));
    layout.mesh.sp = dice.Roll(0, 1) == 1 && layout.mesh.tp > 1;
    layout.mesh.zero = dice.Roll(0, 3);
    layout.recompute = dice.Roll(0, 1) == 1;
    layout.token_budget = dice.Roll(1, 200);
    std::vector<Samples> batches;
    for (const int longest : {4, 60}) batches.push_back(Ragged(dice, dice.Roll(1, 9), longest));
    ExpectAsOneRank(kModels[dice.Roll(0, 3)], layout, batches);
  }
}

TEST(InMeshTraining, EveryLengthFitsBothContextAndSequenceParallelism) {
  Dice dice(0);
  std::vector<Samples> batches;
  for (int length = 1; length <= 33; ++length) batches.push_back(OneOfLength(dice, length));
  ExpectAsOneRank("llama", {{.cp = 2, .tp = 2, .sp = true}}, batches);
}

TEST(InMeshTraining, OddLengthsFitSixteenRanks) {
  Dice dice(0);
  std::vector<Samples> batches;
  for (const int length : {1003, 2006, 15, 1}) batches.push_back(OneOfLength(dice, length));
  batches.push_back(Ragged(dice, 7, 50));
  ExpectAsOneRank("wide", {{.cp = 2, .tp = 8, .sp = true}}, batches);
}

// The batches are [3, 3, 3], [3, 1, 3] and [3, 2, 7].
TEST(InMeshTraining, PositionsWithThreeCoordinatesAreSplitAlongTheirTokens) {
  const TemporaryFolder model;
  nlohmann::json fixture = ValueOrThrow(ReadJsonObject(Fixture("three_axes.json")));
  nlohmann::json config = ValueOrThrow(ReadJsonObject(Fixture("qwen2/config.json")));
  config["rope_scaling"]["mrope_section"] = fixture["mrope_section"];
  model.Write("config.json", config.dump());
  fs::copy(Fixture("qwen2/model.safetensors"), model.path());

  for (const nlohmann::json& given : fixture["batches"]) {
    wire::MicroBatch batch;
    for (const auto& tokens : given["tokens"].get<std::vector<std::vector<int32_t>>>())
      AddSegment(batch, tokens);
    const auto positions = given["positions"].get<std::vector<int32_t>>();
    batch.set_coordinates(3);
    batch.mutable_positions()->Assign(positions.begin(), positions.end());
    for (int i = 0; i < batch.tokens_size(); ++i) {
      batch.add_target_positions(i);
      batch.add_target_tokens(batch.tokens(i));
      batch.add_target_weights(0.1);
      batch.add_advantages(1);
    }
    const Findings whole = Trial(model.path(), {}).Backward(batch);
    EXPECT_THAT(whole.logprobs,
                Pointwise(FloatNear(1e-4), given["logprobs"].get<std::vector<float>>()));
    ExpectSame(Trial(model.path(), {{.cp = 2}}).Backward(batch), whole);
    ExpectSame(Trial(model.path(), {{.cp = 3, .tp = 2, .sp = true}}).Backward(batch), whole);
  }
}

TEST(InMeshTraining, RanksWithFiveMicroBatchesOneAndNoneStayInStep) {
  Dice dice(0);
  std::vector<Samples> batches(1);
  batches[0].AddGroup(dice, 1, {10, 10, 10, 10, 10});
  batches[0].AddGroup(dice, 60, {60});
  std::vector<size_t> samples;
  for (const RankPlan& plan : PlanBatches(batches[0].views(), 3, 10)) {
    samples.push_back(plan.samples.size());
    EXPECT_EQ(plan.micro_batches.size(), 5);
  }
  ASSERT_THAT(samples, ElementsAre(5, 1, 0));
  ExpectAsOneRank("qwen2", {{.dp = 3, .zero = 3}, false, 10}, batches);
}

TEST(InMeshTraining, AnyCountOfSamplesIsUsedOnceOnAnyCountOfRanks) {
  Dice dice(0);
  std::vector<Samples> batches;
  for (int count = 1; count <= 17; ++count) batches.push_back(Ragged(dice, count, 5));
  for (int dp = 2; dp <= 4; ++dp) ExpectAsOneRank("qwen3", {{.dp = dp, .zero = dp - 1}}, batches);
}

// The one target follows the last token, which rank 0 has.
TEST(InMeshTraining, AllTargetsMayLieWithOneContextRank) {
  Dice dice(0);
  std::vector<Samples> batches(1);
  batches[0].AddGroup(dice, 40, {1, 1});
  ExpectAsOneRank("llama", {{.cp = 4}}, batches);
}

// bf16 rounds by up to 2^-9 at each of some fifty steps, so one rank is already a few percent from
// fp32. A layout adds roundings to its sums, and may at most double that.
TEST(InMeshTraining, InBf16ALayoutIsNearlyAsCloseToFp32AsOneRankIs) {
  Dice dice(0);
  Samples samples = Ragged(dice, 12, 30);
  // A token's gradient jumps at the edge of the clip, and any rounding may put it on either side.
  samples.ForgetOldLogProbs();
  for (const std::string& model : kModels) {
    const Tensors truth = Trial(Fixture(model), {}).Backward(samples).gradient;
    const auto error = [&](Layout layout) {
      layout.bf16 = true;
      return WorstError(Trial(Fixture(model), layout).Backward(samples).gradient, truth, 0.1).first;
    };
    const double alone = error({});
    const double sharded = error(kEverything);
    std::cout << model << " in bf16: " << alone << " on one rank, " << sharded << " sharded\n";
    EXPECT_LT(sharded, 2 * alone) << model;
    EXPECT_LT(sharded, 0.1) << model;
  }
}

}  // namespace
}  // namespace rankherd
