#include "tests/model/fixtures.h"
#include "worker/checkpoint/export.h"
#include "worker/model/executor.h"
#include "worker/model/target_scores.h"
#include "worker/policy/adamw.h"
#include "worker/policy/loss.h"

namespace rankherd {
namespace {

class Training : public TinyModel {
 protected:
  static Weights Gradients(const Weights& weights, const wire::BackwardRequest& request,
                           bool recompute = false) {
    Weights gradients = Weights::Zeros(weights.config, Options());
    for (const wire::MicroBatch& batch : request.micro_batches()) {
      const auto loss = [&](const at::Tensor& logprobs) {
        return GrpoLoss(logprobs, batch, request).total;
      };
      ForwardAndBackward(weights, batch, {request.temperature(), recompute, loss, [](size_t) {}},
                         gradients);
    }
    return gradients;
  }

  static Weights TrueGradients() {
    return ValueOrThrow(LoadWeights(folder() / "gradients", Options()));
  }

  // Each tensor relative to its own norm. The floor is for those, like a key bias, that are nearly
  // 0.
  static void ExpectTrueGradients(const Weights& gradients, double tolerance) {
    const Weights truth = TrueGradients();
    const double floor = 1e-2 * GradientNorm(truth);
    for (size_t block = 0; block < truth.blocks.size(); ++block) {
      for (const auto& [name, extent] : truth.layout[block].stored) {
        const at::Tensor expected = ViewOf(truth.blocks[block], extent);
        const double error =
            (ViewOf(gradients.blocks[block], extent) - expected).norm().item<double>();
        EXPECT_LT(error, tolerance * std::max(expected.norm().item<double>(), floor)) << name;
      }
    }
  }

  const FixtureBatch batch_;
};

TEST_P(Training, LogProbsAndLossAreThoseOfTransformers) {
  const nlohmann::json expected = ValueOrThrow(ReadJsonObject(folder() / "expected.json"));
  const wire::BackwardRequest backward = batch_.Request();
  wire::LogProbsRequest request;
  request.set_temperature(backward.temperature());
  *request.mutable_micro_batches() = backward.micro_batches();
  const wire::LogProbs logprobs = ComputeLogProbs(Load(), request);
  EXPECT_THAT(
      logprobs.values(),
      testing::Pointwise(testing::FloatNear(1e-4), expected["logprobs"].get<std::vector<float>>()));
  const LossTerms loss =
      GrpoLoss(ToTensor(logprobs.values(), Options()), backward.micro_batches(0), backward);
  EXPECT_NEAR(loss.total.item<double>(), expected["loss"], 1e-5);
}

TEST_P(Training, GradientsAreThoseOfAutogradHoweverTheBatchIsDivided) {
  const Weights weights = Load();
  for (const auto& [budget, ranks] : {std::pair(4096, 1), {80, 1}, {1, 1}, {20, 3}, {4096, 11}}) {
    SCOPED_TRACE(absl::StrCat("budget ", budget, ", ranks ", ranks));
    ExpectTrueGradients(Gradients(weights, batch_.Request(budget, ranks)), 1e-4);
  }
}

TEST_P(Training, RecomputingChangesNoGradient) {
  ExpectTrueGradients(Gradients(Load(), batch_.Request(), true), 1e-4);
}

TEST_P(Training, Bf16GradientsPointTheSameWay) {
  // bf16 rounds by up to 0.4% at each of dozens of steps, and rounding can move a token across a
  // clip.
  const at::Tensor found = at::cat(Gradients(Load(at::kBFloat16), batch_.Request()).blocks);
  EXPECT_GT(at::cosine_similarity(found, at::cat(TrueGradients().blocks), 0).item<double>(), 0.99);
}

TEST_P(Training, BlocksFinishLastToFirstEvenForAFiller) {
  const Weights weights = Load();
  Weights gradients = Weights::Zeros(weights.config, Options());
  const wire::BackwardRequest request = batch_.Request(4096, 11);
  const auto filler = std::ranges::find(request.micro_batches(), 1, &wire::MicroBatch::tokens_size);
  ASSERT_NE(filler, request.micro_batches().end());
  std::vector<size_t> order;
  ForwardAndBackward(
      weights, *filler,
      {1, false,
       [&](const at::Tensor& logprobs) { return GrpoLoss(logprobs, *filler, request).total; },
       [&](size_t block) { order.push_back(block); }},
      gradients);
  EXPECT_THAT(order, ElementsAre(3, 2, 1, 0));
  EXPECT_EQ(GradientNorm(gradients), 0);
}

TEST_P(Training, ChunksOfLogitsChangeNothing) {
  const at::Tensor unembedding = Load().Unembedding();
  const at::Tensor normed = at::arange(7 * unembedding.size(1), Options()).sin().view({7, -1});
  const auto results = [&](int64_t chunk_elements) {
    TargetScores scores(normed, unembedding, at::arange(7, Options(at::kLong)), 0.7,
                        chunk_elements);
    const at::Tensor weight_gradient = at::zeros_like(unembedding);
    const at::Tensor input_gradient = scores.Backward(at::arange(7, Options()), weight_gradient);
    return at::cat({scores.logprobs(), input_gradient.flatten(), weight_gradient.flatten()});
  };
  EXPECT_TRUE(at::allclose(results(3 * unembedding.size(0)), results(TargetScores::kChunkElements),
                           1e-4, 1e-5));
}

TEST_P(Training, AnExportInShardsLoadsAsTheSameWeights) {
  const Weights weights = Load();
  const TemporaryFolder out;
  ASSERT_OK(ExportModel(weights, folder(), out.path() / "model", /*shard_bytes=*/20000));
  EXPECT_TRUE(Exists(out.path() / "model/model.safetensors.index.json"));
  EXPECT_TRUE(at::cat(ValueOrThrow(LoadWeights(out.path() / "model", Options())).blocks)
                  .equal(at::cat(weights.blocks)));
}

INSTANTIATE_TEST_SUITE_P(Each, Training, EveryModelAndDevice(), ModelAndDeviceName);

TEST(Loss, AHugeLogRatioGivesNoNanOnALiveTokenOrAnIdleOne) {
  wire::MicroBatch batch;
  for (const float weight : {1.0F, 0.0F}) {
    for (const float advantage : {1.0F, -1.0F}) {
      batch.add_target_weights(weight);
      batch.add_advantages(advantage);
      batch.add_old_logprobs(-400);
      batch.add_ref_logprobs(0);
    }
  }
  wire::BackwardRequest settings;
  settings.set_clip_high(0.25);
  settings.set_kl_coef(1);
  const at::Tensor logprobs = at::full({4}, -200.0F).requires_grad_();
  const at::Tensor loss = GrpoLoss(logprobs, batch, settings).total;
  loss.backward();
  EXPECT_FLOAT_EQ(loss.item<float>(), -1.25 + 3 + 2 * 10);
  EXPECT_TRUE(logprobs.grad().equal(at::zeros({4})));
}

}  // namespace
}  // namespace rankherd
