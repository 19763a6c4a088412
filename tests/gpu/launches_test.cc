// How many kernels the model's work takes in bf16.
#include <torch/csrc/autograd/autograd.h>

#include <thread>

#include "batch/batch_plan.h"
#include "common/json_file.h"
#include "common/math.h"
#include "tests/gpu/fixture.h"
#include "tests/support/requests.h"
#include "tests/support/samples.h"
#include "worker/executor/executor.h"
#include "worker/ops/grouped_matmul.h"
#include "worker/rollout/engine.h"
#include "worker/trained/loss.h"

namespace rankherd {
namespace {

class Launches : public OnSimulatedGpu {
 protected:
  // Returns one of the fixtures' architectures, with heads that FlashAttention can read in place.
  Weights ModelOf(const std::string& family, int layers, int experts = 0) const {
    nlohmann::json config = ValueOrThrow(ReadJsonObject(Fixture(family) / "config.json"));
    config.update({{"hidden_size", 32}, {"head_dim", 8}, {"num_hidden_layers", layers}});
    config.erase("layer_types");
    // As in the published models, only Qwen2 has a bias. Each further one takes a kernel to train.
    config.erase("attention_bias");
    config.erase("mlp_bias");
    if (experts > 0)
      config.update({{"num_local_experts", experts}, {"mlp_only_layers", nlohmann::json::array()}});
    const fs::path folder = simulated_gpu::PathOf("model");
    fs::create_directory(folder);
    ThrowIfError(ReplaceFile(folder / "config.json", config.dump()));
    Weights weights = Weights::Zeros(WeightLayout(ValueOrThrow(ReadModelConfig(folder))),
                                     at::TensorOptions(gpu_).dtype(at::kBFloat16));
    at::manual_seed(0);
    for (const at::Tensor& block : weights.blocks) block.copy_(at::randn(block.sizes()) * 0.3);
    weights.version = 0;
    return weights;
  }

  static simulated_gpu::Counts CountsOf(absl::FunctionRef<void()> work) {
    const simulated_gpu::Counts before = GpuCounts();
    work();
    const simulated_gpu::Counts after = GpuCounts();
    simulated_gpu::Counts own = {};
    for (const auto field :
         {&simulated_gpu::Counts::launches, &simulated_gpu::Counts::graph_launches,
          &simulated_gpu::Counts::syncs, &simulated_gpu::Counts::copies})
      own.*field = after.*field - before.*field;
    return own;
  }

  static Requests Endless() {
    Requests requests = RaggedRequests(1);
    for (wire::GenerationRequest& request : requests) {
      request.mutable_sampling()->clear_stop_tokens();
      request.mutable_sampling()->set_max_new_tokens(100);
    }
    requests[0].mutable_sampling()->set_top_p(0.9);
    return requests;
  }

  // Returns the counts of `tokens` passes of decoding, once the graphs have been captured.
  simulated_gpu::Counts Decoding(const Weights& weights, bool graphs, int tokens = 1) const {
    const DeviceMesh mesh = {.device = gpu_};
    Engine engine(weights, mesh, {.cache_bytes = 1 << 24, .graphs = graphs});
    engine.Step(StepWith(Endless(), 3));
    return CountsOf([&] { engine.Step(StepWith({}, tokens)); });
  }

  // Returns the counts of forward and backward for two prompts that have two responses each.
  simulated_gpu::Counts Training(const Weights& weights) const {
    const std::array<std::vector<int32_t>, 2> prompts = {{{1, 2, 3}, {4, 5, 6, 7}}};
    std::vector<SampleView> samples;
    samples.reserve(4);
    for (int i = 0; i < 4; ++i)
      samples.push_back(
          {.prompt = prompts[i / 2], .response = prompts[i % 2], .weight = 1, .advantage = 1});
    MicroBatches batches;
    *batches.Add() = PlanBatches(ToSequences(samples), 1, 4096)[0].micro_batches[0];
    const auto loss = [](const wire::MicroBatch& batch, const at::Tensor& logprobs,
                         const at::Tensor& entropy) {
      return PolicyLoss(logprobs, entropy, batch, wire::BackwardRequest()).total;
    };
    const auto inspect = [](size_t /*block*/, const at::Tensor& /*gradient*/) {};
    const DeviceMesh mesh = {.device = gpu_};
    GradientSum gradients(weights.layout->config, mesh);
    const auto train = [&] {
      ForwardAndBackward(weights, mesh, batches, Pixels(), {.loss = loss, .inspect = inspect},
                         gradients);
    };
    train();
    return CountsOf(train);
  }

  static void ExpectAtMost(int64_t found, int64_t most, const std::string& what) {
    std::cout << what << ": " << found << "\n";
    EXPECT_LE(found, most) << what;
    EXPECT_GT(found, 0) << what;
  }
};

TEST_F(Launches, ADenseLayerTakesTenKernelsToDecodeAndFortyToTrain) {
  for (const std::string family : {"llama", "qwen2", "qwen3"}) {
    const Weights fewer = ModelOf(family, 2);
    const Weights more = ModelOf(family, 3);
    ExpectAtMost(Decoding(more, false).launches - Decoding(fewer, false).launches, 10,
                 "kernels for a decoded layer of " + family);
    ExpectAtMost(Training(more).launches - Training(fewer).launches, 40,
                 "kernels for a trained layer of " + family);
  }
}

TEST_F(Launches, TheHostEnqueuesAtMostTenThingsForADecodedToken) {
  for (const int experts : {0, 16}) {
    const simulated_gpu::Counts counts =
        Decoding(ModelOf(experts > 0 ? "qwen3_moe" : "qwen2", 3, experts), true, /*tokens=*/8);
    EXPECT_EQ(counts.graph_launches, 8);
    EXPECT_EQ(counts.syncs, 8);
    ExpectAtMost(DivideUp(counts.launches + counts.copies, 8), 10,
                 "launches and copies for a token");
  }
}

TEST_F(Launches, TheHostEnqueuesTheNextTokenBeforeThisOneIsComputed) {
  const Weights weights = ModelOf("qwen2", 1);
  const DeviceMesh mesh = {.device = gpu_};
  Engine engine(weights, mesh, {.cache_bytes = 1 << 24, .graphs = true});
  engine.Step(StepWith(Endless(), 3));
  const simulated_gpu::Counts before = GpuCounts();
  Begin(simulated_gpu::kComputeStalls);
  const std::jthread release([&] {
    while (GpuCounts().syncs == before.syncs) std::this_thread::yield();
    EXPECT_EQ(GpuCounts().graph_launches, before.graph_launches + 2);
    EndGpuFault(simulated_gpu::kComputeStalls);
  });
  engine.Step(StepWith({}, 4));
}

TEST_F(Launches, TheBackwardOf128ExpertsTakesTwentyKernels) {
  const auto random = [&](at::IntArrayRef shape) {
    at::Tensor x = at::randn(shape).to(gpu_, at::kBFloat16).requires_grad_();
    x.mutable_grad() = at::zeros_like(x, at::kFloat);
    return x;
  };
  const at::Tensor rows = random({128, 32});
  const Runs runs(at::arange(128, gpu_) % 2 * 2);
  const at::Tensor gate_up = GroupedLinear(Operand::Kept(rows), random({128 * 16, 32}), runs);
  const at::Tensor output = GroupedLinear(Swiglu(gate_up), random({128 * 32, 8}), runs);
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  const auto backward = [&] { torch::autograd::grad({output}, {rows}, {output.detach()}); };
  ExpectAtMost(CountsOf(backward).launches, 20, "kernels for the backward of 128 experts");
}

TEST_F(Launches, TrainingNeitherWaitsForTheRouterNorLaunchesMoreForMoreExperts) {
  const simulated_gpu::Counts few = Training(ModelOf("qwen3_moe", 2, 8));
  const simulated_gpu::Counts many = Training(ModelOf("qwen3_moe", 2, 128));
  EXPECT_EQ(many.launches, few.launches);
  EXPECT_EQ(many.syncs, 0);
}

}  // namespace
}  // namespace rankherd
