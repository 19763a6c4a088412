// Pipelines, experts and vision towers never change the answer either.
#include "batch/batch_share.h"
#include "common/os/process.h"
#include "models/model_config.h"
#include "tests/cluster/same_answer.h"

namespace rankherd {
namespace {

const std::vector<std::string> kWithExperts = {"qwen3_moe", "qwen3_vl_moe"};
const std::vector<std::string> kWithTower = {"qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"};

// Groups with up to two images each, or none.
Samples RaggedWithImages(Dice& dice, int groups) {
  Samples samples;
  for (; groups > 0; --groups) {
    std::vector<PromptImage> images(dice.Roll(0, 2));
    int length = 0;
    for (PromptImage& image : images) {
      image = {length + dice.Roll(0, 3), dice.Roll(1, 5), dice.Roll(1, 5)};
      length = image.start + image.rows * image.columns;
    }
    samples.AddGroup(dice, length + dice.Roll(1, 4), {dice.Roll(1, 9), dice.Roll(1, 9)}, images);
  }
  return samples;
}

TEST(InMeshPipeline, AloneAndWithEachOtherTechniqueItGivesTheGradientOfTransformers) {
  const std::vector<std::string> models = {"qwen2", "llama", "qwen3_vl", "qwen3_moe", "qwen2_5_vl"};
  for (const std::string& model : models) ExpectAsTransformers(model, {{.pp = 2}});
  for (size_t i = 0; i < Techniques().size(); ++i) {
    Layout layout = {{.pp = 2}};
    Techniques()[i](layout);
    ExpectAsTransformers(models[i % models.size()], layout);
    ExpectAsTransformers("wide", layout);
  }
}

// The embeddings of both are tied, and the tower's deep features are for the first two layers.
TEST(InMeshPipeline, StagesMayBeUnevenOrHaveNoLayer) {
  ExpectAsTransformers("qwen3_moe", {{.pp = 3}, false, 1});
  ExpectAsTransformers("qwen3_moe", {{.pp = 2, .stage_layers = {1, 3}}, true, 20});
  ExpectAsTransformers("qwen3_vl", {{.dp = 2, .zero = 3, .pp = 3}, false, 1});
  ExpectAsTransformers("qwen3_vl", {{.pp = 5, .stage_layers = {0, 1, 1, 1, 0}}, false, 1});
}

TEST(InMeshPipeline, ThereMayBeFewerMicroBatchesThanStagesOrManyOfAnyLength) {
  Dice dice(0);
  std::vector<Samples> batches;
  for (const int count : {1, 2, 3, 4, 5, 13}) batches.push_back(Ragged(dice, count, 30));
  ExpectAsOneRank("qwen3_moe", {{.pp = 4}, false, 25}, batches);
}

TEST(InMeshExperts, AloneAndWithEachOtherTechniqueTheyGiveTheGradientOfTransformers) {
  auto techniques = Techniques();
  techniques.push_back([](Layout& layout) { layout.mesh.pp = 2; });
  for (size_t i = 0; i < techniques.size(); ++i) {
    Layout layout;
    techniques[i](layout);
    ExpectAsTransformers(kWithExperts[i % 2], layout);
    // The experts then have replicas too, which ZeRO divides among.
    layout.mesh.dp *= 2;
    layout.mesh.ep = 2;
    ExpectAsTransformers(kWithExperts[(i + 1) % 2], layout);
  }
}

TEST(InMeshExperts, EpIsAnyDivisorOfAStagesRanks) {
  ExpectAsTransformers("qwen3_moe", {{.dp = 3, .zero = 3, .ep = 3}});
  ExpectAsTransformers("qwen3_moe", {{.dp = 3, .tp = 2, .zero = 2, .ep = 3}});
  ExpectAsTransformers("qwen3_moe", {{.tp = 4, .zero = 3, .ep = 2}});
  ExpectAsTransformers("qwen3_moe", {{.cp = 2, .tp = 2, .sp = true, .ep = 4}});
  ExpectAsTransformers("qwen3_vl_moe", {{.dp = 2, .tp = 4, .zero = 1, .pp = 2, .ep = 8}, true, 30});
}

// Of the eight ranks, three have none of the ten experts, and the one token visits two.
TEST(InMeshExperts, AnExpertMayGetNoTokenAndARankHaveNoneToSend) {
  Dice dice(0);
  std::vector<Samples> batches;
  batches.push_back(OneOfLength(dice, 1));
  const Tensors gradient = Trial(Fixture("qwen3_moe"), {}).Backward(batches[0]).gradient;
  const std::vector<float>& down = gradient.at("model.layers.0.mlp.experts.down_proj");
  ASSERT_EQ(std::ranges::count(down, 0), down.size() * 8 / 10);
  ExpectAsOneRank("qwen3_moe", {{.dp = 2, .tp = 4, .ep = 8}}, batches);
  ExpectAsOneRank("qwen3_moe", {{.tp = 4}}, batches);
}

TEST(InMeshVision, EachTechniqueGivesTheGradientOfTransformers) {
  for (size_t i = 0; i < Techniques().size(); ++i) {
    Layout layout;
    Techniques()[i](layout);
    ExpectAsTransformers(kWithTower[i % kWithTower.size()], layout);
  }
}

TEST(InMeshVision, AnImageMayLieAcrossContextAndSequenceSharesBesideSamplesOfText) {
  const Mesh mesh = {.cp = 2, .tp = 2, .sp = true};
  Dice dice(0);
  std::vector<Samples> batches(1);
  batches[0].AddGroup(dice, 27, {4, 6}, {{2, 4, 6}});
  batches[0].AddGroup(dice, 5, {3, 2});
  const wire::MicroBatch batch = batches[0].Request().micro_batches(0);
  for (const int rank : {0, 2}) {
    const wire::MicroBatch share = ShareOfBatch(batch, mesh, rank).batch;
    const std::span<const int32_t> numbers = share.image_tokens();
    ASSERT_GT(std::ranges::max(numbers.first(numbers.size() / 2)), 0);
    ASSERT_GT(std::ranges::max(numbers.last(numbers.size() / 2)), 0);
  }
  for (int groups = 1; groups <= 4; ++groups) batches.push_back(RaggedWithImages(dice, groups));
  for (const std::string& model : kWithTower) {
    ExpectAsOneRank(model, {mesh}, batches);
    ExpectAsTransformers(model, {mesh});
  }
}

TEST(InMeshVision, ARankWithNoImageJoinsEveryCollective) {
  Dice dice(0);
  std::vector<Samples> batches(2);
  batches[0].AddGroup(dice, 9, {2}, {{1, 2, 3}});
  batches[0].AddGroup(dice, 9, {2});
  batches[1].AddGroup(dice, 9, {2});
  for (const int zero : {0, 3}) ExpectAsOneRank("qwen3_vl", {{.dp = 3, .zero = zero}}, batches);
}

TEST(InMeshVision, AFrozenTowerGetsNoGradientAndNoDecay) {
  const fs::path model = Fixture("qwen3_vl");
  Tensors truth = ReadTensors(model / "gradients");
  Trial trial(model, {.mesh = {.dp = 2, .tp = 2, .zero = 3, .pp = 2}, .freeze_vision = true});
  const Tensors before = ReadTensors(trial.ExportWeights());
  const Tensors gradient = trial.Backward(Samples::OfFixture("qwen3_vl")).gradient;
  trial.Update();
  for (const auto& [name, values] : ReadTensors(trial.ExportWeights())) {
    const bool in_tower = name.starts_with("model.visual.");
    EXPECT_EQ(values == before.at(name), in_tower) << name;
    if (in_tower) std::ranges::fill(truth.at(name), 0);
  }
  ExpectSameGradient(gradient, truth);
}

// With tp 4, two ranks share each KV head, and each has one key head of the recurrence. So only one
// of two context-parallel ranks gets a head of that.
TEST(InMeshFamilies, EachGivesTheGradientOfTransformersWhenSplit) {
  for (const std::string& model : Families()) ExpectAsTransformers(model, {{.cp = 2, .tp = 4}});
  ExpectAsTransformers("gemma3", {{.cp = 3, .tp = 2, .sp = true, .zero = 3}, true, 200});
  ExpectAsTransformers("glm4_moe", {{.dp = 2, .tp = 2, .zero = 3, .pp = 2, .ep = 2}});
  ExpectAsTransformers("glm4_moe", {{.tp = 2, .sp = true, .ep = 2}});
  ExpectAsTransformers("qwen3_5_moe", {{.dp = 2, .tp = 2, .ep = 4}});
  ExpectAsTransformers("qwen3_5_moe", {{.cp = 3, .tp = 2, .sp = true, .zero = 3, .ep = 3}, true});
}

// Every token visits every expert, or rounding would decide between some.
TEST(InMeshLargeLayouts, InBf16TheyAreNearlyAsCloseToFp32AsOneRankIs) {
  const TemporaryFolder moe;
  fs::copy(Fixture("qwen3_vl_moe"), moe.path());
  nlohmann::json config = ValueOrThrow(ReadJsonObject(moe.path() / "config.json"));
  config["text_config"]["num_experts_per_tok"] = 16;
  moe.Write("config.json", config.dump());
  Dice dice(0);
  Samples samples = RaggedWithImages(dice, 8);
  ExpectCloseInBf16(
      moe.path(), {{.dp = 2, .tp = 4, .sp = true, .zero = 1, .pp = 2, .ep = 8}, true, 40}, samples);
  ExpectCloseInBf16(Fixture("qwen3_vl"), {{.cp = 2, .tp = 2, .zero = 3, .pp = 3}, false, 40},
                    samples);
}

TEST(InMeshLargeLayouts, RandomOnesAgreeWithOneRankOnRandomBatches) {
  std::vector<std::string> models = Families();
  models.emplace_back("qwen3_vl_moe");
  // The seeds take turns at the models.
  const int seeds = std::stoi(GetEnv("RANKHERD_LAYOUTS").value_or("10"));
  for (int seed = 0; seed < seeds; ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    const std::string& model = models[seed % models.size()];
    const ModelConfig config = ValueOrThrow(ReadModelConfig(Fixture(model)));
    Dice dice(seed);
    Layout layout;
    Mesh& mesh = layout.mesh;
    mesh.pp = dice.Roll(1, static_cast<int>(config.layers.size()));
    mesh.tp = 1 << dice.Roll(0, 2);
    mesh.cp = dice.Roll(1, std::min(3, 12 / mesh.ranks()));
    mesh.dp = dice.Roll(1, std::min(3, 12 / mesh.ranks()));
    mesh.ep =
        config.experts() == nullptr ? 1 : dice.Roll(1, static_cast<int>(config.experts()->count));
    while (mesh.stage_ranks() % mesh.ep != 0) --mesh.ep;
    mesh.sp = dice.Roll(0, 1) == 1 && mesh.tp > 1;
    mesh.zero = dice.Roll(0, 3);
    layout.recompute = dice.Roll(0, 1) == 1;
    layout.token_budget = dice.Roll(1, 100);
    std::vector<Samples> batches;
    batches.push_back(config.vision ? RaggedWithImages(dice, dice.Roll(1, 5))
                                    : Ragged(dice, dice.Roll(1, 9), 70));
    ExpectAsOneRank(model, layout, batches);
  }
}

}  // namespace
}  // namespace rankherd
