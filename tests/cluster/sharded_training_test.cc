// The layout never changes the answer: real ranks against transformers, and against one rank.
#include <iostream>
#include <set>

#include "common/os/process.h"
#include "tests/cluster/same_answer.h"

namespace rankherd {
namespace {

using ::testing::FloatNear;
using ::testing::Pointwise;

const std::vector<std::string> kModels = {"llama", "qwen2", "qwen3", "wide"};
const Layout kEverything = {{.dp = 2, .cp = 2, .tp = 2, .sp = true, .zero = 3}, true, 40};

TEST(InMeshTraining, EachTechniqueAloneAndEachPairGivesTheGradientOfTransformers) {
  std::set<std::string> tried;
  for (size_t first = 0; first < Techniques().size(); ++first) {
    for (size_t second = first; second < Techniques().size(); ++second) {
      Layout layout;
      Techniques()[first](layout);
      Techniques()[second](layout);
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

TEST(InMeshTraining, ReplicasKeepTheSameBitsAndOneThatDoesNotIsOutvoted) {
  Dice dice(0);
  const Samples samples = Ragged(dice, 9, 9);
  for (const auto& [mesh, culprits] : {std::pair<Mesh, std::vector<int>>{{.dp = 7}, {1}},
                                       {{.dp = 4, .cp = 2}, {1}},
                                       {{.dp = 2, .tp = 2}, {1, 3}}}) {
    Trial trial(Fixture("llama"), {.mesh = mesh, .bf16 = mesh.cp > 1});
    for (int step = 0; step < 2; ++step) {
      trial.Backward(samples);
      trial.Update();
    }
    trial.Backward(samples);
    const wire::UpdateReply::Disagreement found = trial.UpdateWronglyOn(1);
    EXPECT_THAT(found.ranks(), testing::ElementsAreArray(culprits));
    EXPECT_EQ(found.tensor(), "model.embed_tokens.weight");
  }
}

TEST(InMeshTraining, ThereMayBeFewerSamplesAndTokensThanRanks) {
  Dice dice(0);
  std::vector<Samples> batches;
  batches.push_back(OneOfLength(dice, 1));
  for (int count = 1; count <= 3; ++count) batches.push_back(Ragged(dice, count, 9));
  ExpectAsOneRank("wide", kEverything, batches);
}

TEST(InMeshTraining, RandomLayoutsAgreeWithOneRankOnRandomBatches) {
  const int seeds = std::stoi(GetEnv("RANKHERD_LAYOUTS").value_or("5"));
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
  std::vector<size_t> targets;
  for (const RankPlan& plan : PlanBatches(batches[0].sequences(), 3, 10)) {
    targets.push_back(plan.targets.size());
    EXPECT_EQ(plan.micro_batches.size(), 5);
  }
  ASSERT_THAT(targets, ElementsAre(50, 60, 0));
  ExpectAsOneRank("qwen2", {{.dp = 3, .zero = 3}, false, 10}, batches);
}

// The parts split a group, and take turns at the tokens of each response, by their masks.
TEST(InMeshTraining, GradientsAccumulateOverCallsAndMaskedTokensGetNone) {
  for (const auto& [model, mesh] : std::vector<std::pair<std::string, Mesh>>{
           {"qwen2", {}},
           {"qwen2", {.dp = 2, .tp = 2, .sp = true}},
           {"qwen2", {.dp = 2, .cp = 2, .zero = 1}},
           {"qwen2", {.dp = 2, .zero = 3, .pp = 2}},
           {"qwen3_vl_moe", {.dp = 2, .tp = 2, .zero = 2, .ep = 2}}}) {
    SCOPED_TRACE(Describe(mesh));
    std::vector<std::vector<Sequence>> parts(3);
    const std::vector<Sequence> sequences = Samples::OfFixture(model).sequences();
    for (size_t i = 0; i < 2 * sequences.size(); ++i) {
      Sequence& half = parts[i < 2 ? 2 : i % 2].emplace_back(sequences[i / 2]);
      for (size_t token = 0; token < half.tokens.size(); ++token) {
        half.mask.push_back(token % 2 == i % 2);
        half.weights[token] *= 4;
      }
    }
    ExpectSameGradient(Trial(Fixture(model), {mesh}).Accumulate(parts, 0.25),
                       ReadTensors(Fixture(model) / "gradients"));
  }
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

TEST(InMeshTraining, InBf16ALayoutIsNearlyAsCloseToFp32AsOneRankIs) {
  Dice dice(0);
  Samples samples = Ragged(dice, 12, 30);
  for (const std::string& model : kModels) ExpectCloseInBf16(Fixture(model), kEverything, samples);
}

}  // namespace
}  // namespace rankherd
