#include "tests/model/fixtures.h"
#include "worker/checkpoint/export.h"
#include "worker/executor/executor.h"
#include "worker/layers/target_logprobs.h"
#include "worker/ops/to_tensor.h"
#include "worker/trained/loss.h"

namespace rankherd {
namespace {

class Training : public TinyModel {
 protected:
  static Weights Gradients(const Weights& weights, const wire::BackwardRequest& request,
                           bool recompute = false, std::vector<size_t>* order = nullptr) {
    GradientSum gradients(weights.layout->config, Alone());
    const auto loss = [&](const wire::MicroBatch& batch, const at::Tensor& logprobs,
                          const at::Tensor& entropy) {
      return PolicyLoss(logprobs, entropy, batch, request).total;
    };
    const auto inspect = [&](size_t block, const at::Tensor& /*gradient*/) {
      if (order != nullptr) order->push_back(block);
    };
    ForwardAndBackward(weights, Alone(), request.micro_batches(), request.pixels(),
                       {request.temperature(), recompute, loss, inspect}, gradients);
    return gradients.sum();
  }

  static wire::LogProbs LogProbs(const Weights& weights, const wire::BackwardRequest& backward) {
    wire::LogProbsRequest request;
    request.set_temperature(backward.temperature());
    *request.mutable_micro_batches() = backward.micro_batches();
    *request.mutable_pixels() = backward.pixels();
    return ComputeLogProbs(weights, Alone(), request);
  }

  static Weights TrueGradients() {
    return ValueOrThrow(LoadWeights(folder() / "gradients", Options()));
  }

  // Each tensor relative to its own norm. The floor is for those, like a key bias, that are nearly
  // 0.
  static void ExpectTrueGradients(const Weights& gradients, double tolerance) {
    const Weights truth = TrueGradients();
    const double floor = 1e-2 * at::cat(truth.blocks).norm().item<double>();
    for (const ShardedTensor& tensor : truth.layout->tensors) {
      if (truth.layout->IsFrozen(tensor.slice.tensor)) continue;
      const at::Tensor expected = ViewOf(truth.blocks, tensor.slice);
      const double error =
          (ViewOf(gradients.blocks, tensor.slice) - expected).norm().item<double>();
      EXPECT_LT(error, tolerance * std::max(expected.norm().item<double>(), floor)) << tensor.name;
    }
  }

  const Samples batch_ = Samples::OfFixture(std::get<0>(GetParam()));
};

TEST_P(Training, LogProbsAndLossAreThoseOfTransformers) {
  const nlohmann::json expected = ValueOrThrow(ReadJsonObject(folder() / "expected.json"));
  const wire::BackwardRequest backward = batch_.Request();
  const wire::LogProbs logprobs = LogProbs(Load(), backward);
  EXPECT_THAT(
      logprobs.values(),
      testing::Pointwise(testing::FloatNear(1e-4), expected["logprobs"].get<std::vector<float>>()));
  const at::Tensor values = ToTensor(logprobs.values(), Options());
  const LossTerms loss =
      PolicyLoss(values, at::zeros_like(values), backward.micro_batches(0), backward);
  EXPECT_NEAR(loss.total.item<double>(), expected["loss"], 1e-5);
}

TEST_P(Training, GradientsAreThoseOfAutogradHoweverTheBatchIsDivided) {
  const Weights weights = Load();
  for (const auto& [budget, ranks] : {std::pair(4096, 1), {80, 1}, {1, 1}, {20, 3}, {4096, 11}}) {
    SCOPED_TRACE(absl::StrCat("budget ", budget, ", ranks ", ranks));
    ExpectTrueGradients(Gradients(weights, batch_.Request(budget, ranks)), 1e-4);
  }
}

// This is how a caller trains with a loss of its own: it gets the log-probs, differentiates its
// loss with respect to them, and sends the derivatives as weights.
TEST_P(Training, TheLinearObjectiveWithALossesDerivativesGivesThatLossesGradient) {
  wire::BackwardRequest request = batch_.Request();
  wire::MicroBatch& batch = *request.mutable_micro_batches(0);
  const at::Tensor logprobs =
      ToTensor(LogProbs(Load(), request).values(), at::kFloat).requires_grad_();
  PolicyLoss(logprobs, at::zeros_like(logprobs), batch, request).total.backward();
  std::copy_n(logprobs.grad().const_data_ptr<float>(), logprobs.numel(),
              batch.mutable_target_weights()->begin());
  request.set_objective("linear");
  request.set_kl_coef(0);
  ExpectTrueGradients(Gradients(Load(), request), 1e-4);
}

TEST_P(Training, RecomputingChangesNoGradient) {
  ExpectTrueGradients(Gradients(Load(), batch_.Request(), true), 1e-4);
}

TEST_P(Training, Bf16GradientsPointTheSameWay) {
  const Weights weights = Load(at::kBFloat16);
  wire::BackwardRequest request = batch_.Request();
  wire::MicroBatch& batch = *request.mutable_micro_batches(0);
  const ModelConfig& config = weights.layout->config;
  if (config.experts() != nullptr) {
    // Rounding could send a token to another expert. So both types are told which ones to visit.
    const at::Tensor experts =
        at::arange(batch.tokens_size() * config.choices_per_token(), at::kShort) %
        config.experts()->count;
    batch.mutable_routing()->assign(static_cast<const char*>(experts.const_data_ptr()),
                                    experts.nbytes());
  }
  const Weights truth = Gradients(Load(), request);
  // Rounding could move a token across a clip, and switch its gradient. So each keeps its ratios.
  const wire::LogProbs rounded = LogProbs(weights, request);
  const wire::LogProbs exact = LogProbs(Load(), request);
  for (auto* others : {batch.mutable_old_logprobs(), batch.mutable_ref_logprobs()}) {
    for (int i = 0; i < others->size(); ++i) (*others)[i] += rounded.values(i) - exact.values(i);
  }
  // bf16 rounds by up to 0.4% at each of dozens of steps.
  const Weights found = Gradients(weights, request);
  EXPECT_GT(at::cosine_similarity(at::cat(found.blocks), at::cat(truth.blocks), 0).item<double>(),
            0.999);
}

TEST_P(Training, BlocksFinishLastToFirstEvenForAFiller) {
  const wire::BackwardRequest request = batch_.Request(4096, 11);
  const auto filler = std::ranges::find(request.micro_batches(), 1, &wire::MicroBatch::tokens_size);
  ASSERT_NE(filler, request.micro_batches().end());
  wire::BackwardRequest only = Samples::Settings();
  *only.add_micro_batches() = *filler;
  std::vector<size_t> order;
  const Weights gradients = Gradients(Load(), only, false, &order);
  std::ranges::reverse(order);
  EXPECT_EQ(order, gradients.layout->path);
  EXPECT_EQ(at::cat(gradients.blocks).norm().item<double>(), 0);
}

TEST_P(Training, ChunksOfLogitsChangeNothing) {
  const Weights weights = Load();
  const Decoder decoder(*weights.layout, Alone());
  const at::Tensor unembedding = weights.Block(weights.layout->unembedding_block()).Unembedding();
  const at::Tensor normed = at::arange(7 * unembedding.size(1), Options()).sin().view({7, -1});
  const auto results = [&](int64_t chunk_elements) {
    TargetLogProbs scores(decoder, normed, unembedding, at::arange(7, Options(at::kLong)),
                          {0.7, true, chunk_elements});
    const at::Tensor weight_gradient = at::zeros_like(unembedding);
    const at::Tensor input_gradient = scores.Backward(at::arange(7, Options()), weight_gradient);
    return at::cat(
        {scores.logprobs(), scores.entropy(), input_gradient.flatten(), weight_gradient.flatten()});
  };
  EXPECT_TRUE(at::allclose(results(3 * unembedding.size(0)), results(1 << 20), 1e-4, 1e-5));
}

TEST_P(Training, AnExportInShardsLoadsAsTheSameWeights) {
  const Weights weights = Load();
  const TemporaryFolder out;
  ASSERT_OK(ExportModel(weights, ProcessGroup(), Alone().device,
                        {.descriptions = folder(),
                         .model = out.path() / "model",
                         .options = {.file_bytes = 20000, .bucket_bytes = 1000}}));
  EXPECT_TRUE(Exists(out.path() / "model/model.safetensors.index.json"));
  EXPECT_TRUE(at::cat(ValueOrThrow(LoadWeights(out.path() / "model", Options())).blocks)
                  .equal(at::cat(weights.blocks)));
}

INSTANTIATE_TEST_SUITE_P(Each, Training, EveryModelAndDevice(), ModelAndDeviceName);
INSTANTIATE_TEST_SUITE_P(ExpertsAndTowers, Training,
                         testing::Combine(testing::Values("qwen3_moe", "qwen2_5_vl", "qwen3_vl",
                                                          "qwen3_vl_moe"),
                                          testing::Values("cpu", "aten", "cuda:0")),
                         ModelAndDeviceName);

INSTANTIATE_TEST_SUITE_P(Families, Training,
                         testing::Combine(testing::ValuesIn(Families()),
                                          testing::Values("cpu", "aten", "cuda:0")),
                         ModelAndDeviceName);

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
  (*settings.mutable_settings())["clip_high"] = 0.25;
  settings.set_kl_coef(1);
  const at::Tensor logprobs = at::full({4}, -200.0F).requires_grad_();
  const at::Tensor loss = PolicyLoss(logprobs, at::zeros({4}), batch, settings).total;
  loss.backward();
  EXPECT_FLOAT_EQ(loss.item<float>(), -1.25 + 3 + 2 * 10);
  EXPECT_TRUE(logprobs.grad().equal(at::zeros({4})));
}

}  // namespace
}  // namespace rankherd
