// Times the rollout's engine alone, for generation.py and engine.py: bench-generate TASK. TASK and
// each line that it prints are JSON. On request it also profiles generation, and training on what
// was generated. kernels.py uses this program too, since another would not fit in the GPU bundle.
#include <iostream>
#include <limits>

#include "absl/time/clock.h"
#include "batch/batch_plan.h"
#include "batch/work_sizes.h"
#include "bench/kernel_profile.h"
#include "bench/kernel_times.h"
#include "nlohmann/json.hpp"
#include "runtime/exception.h"
#include "worker/checkpoint/load.h"
#include "worker/executor/executor.h"
#include "worker/memory/device.h"
#include "worker/rollout/engine.h"
#include "worker/trained/loss.h"

namespace rankherd {
namespace {

wire::StepRequest StepOf(const nlohmann::json& task, int new_tokens, uint64_t round) {
  wire::Sampling sampling;
  sampling.set_max_new_tokens(new_tokens);
  sampling.set_temperature(1);
  sampling.set_top_p(1);
  for (const int token : task["stop_tokens"]) sampling.add_stop_tokens(token);
  wire::StepRequest step;
  step.set_max_passes(std::numeric_limits<int32_t>::max());
  uint64_t sequences = 0;
  for (const nlohmann::json& tokens : task["prompts"]) {
    wire::GenerationRequest& request = *step.add_add();
    request.set_id(step.add_size() - 1);
    request.mutable_tokens()->Add(tokens.begin(), tokens.end());
    *request.mutable_sampling() = sampling;
    for (int sample = 0; sample < task["samples"]; ++sample)
      request.add_random_streams(round << 32 | ++sequences);
  }
  return step;
}

// With the gradients, micro-batches of this size leave a 7B model on one GPU of 80 GB.
constexpr int64_t kProfiledTokens = 4096;

nlohmann::json ProfileTraining(const Weights& weights, const DeviceMesh& mesh,
                               const wire::StepRequest& step, const wire::StepReply& reply) {
  std::vector<SampleView> samples;
  for (const wire::Completion& completion : reply.completions()) {
    samples.push_back({.prompt = step.add(static_cast<int>(completion.request())).tokens(),
                       .response = completion.tokens(),
                       .weight = 1e-4,
                       .advantage = 1});
  }
  MicroBatches batches;
  *batches.Add() =
      PlanBatches(ToSequences(samples), /*ranks=*/1, kProfiledTokens).front().micro_batches.front();
  const auto loss = [](const wire::MicroBatch& batch, const at::Tensor& logprobs,
                       const at::Tensor& entropy) {
    return PolicyLoss(logprobs, entropy, batch, wire::BackwardRequest()).total;
  };
  const auto inspect = [](size_t /*block*/, const at::Tensor& /*gradient*/) {};
  GradientSum gradients(weights.layout->config, mesh);
  const auto train = [&] {
    ForwardAndBackward(weights, mesh, batches, Pixels(), {.loss = loss, .inspect = inspect},
                       gradients);
  };
  train();  // Libraries set themselves up on first use.
  return ProfileKernels(mesh.device, train);
}

// In each turn, every conversation gets a response and then `reply_tokens` further tokens.
nlohmann::json MeasureConversations(Engine& engine, const nlohmann::json& task, bool keep_cache) {
  const absl::Time start = absl::Now();
  wire::StepRequest step = StepOf(task, task["new_tokens"], 0);
  int64_t computed = 0;
  int64_t tokens = 0;
  for (int turn = 0; turn < task["turns"]; ++turn) {
    if (turn == 0 || !keep_cache) engine.Release();
    for (wire::GenerationRequest& request : *step.mutable_add()) request.set_retain(true);
    const wire::StepReply reply = engine.Step(step);
    computed += reply.computed_tokens();
    tokens = 0;
    for (const wire::Completion& completion : reply.completions()) {
      auto& history = *step.mutable_add(static_cast<int>(completion.request()))->mutable_tokens();
      history.MergeFrom(completion.tokens());
      tokens += history.size();
      for (int i = 0; i < task["reply_tokens"]; ++i) history.Add(100 + turn);
    }
  }
  return {{"seconds", absl::ToDoubleSeconds(absl::Now() - start)},
          {"computed_tokens", computed},
          {"tokens", tokens}};
}

void Measure(const nlohmann::json& task) {
  const DeviceMesh mesh = {.device = UseDevice(task["device"] == "cuda" ? "cuda:0" : "cpu")};
  const Weights weights = ValueOrThrow(
      LoadWeights(task["model"].get<std::string>(),
                  at::TensorOptions(mesh.device)
                      .dtype(task["precision"] == "bf16" ? at::kBFloat16 : at::kFloat)));
  const double cache =
      DefaultCacheFraction(mesh.device.is_cuda()) * static_cast<double>(TotalMemory(mesh.device));
  Engine engine(weights, mesh,
                {.cache_bytes = static_cast<int64_t>(cache), .graphs = task["graphs"]});
  // Each round starts with an empty cache, as a step of training does.
  const auto generate = [&](int new_tokens, int round) {
    wire::StepReply reply = engine.Step(StepOf(task, new_tokens, round));
    engine.Release();
    return reply;
  };
  generate(2, 0);
  nlohmann::json results;
  if (task.contains("turns")) {
    results["with the prefix cache"] = MeasureConversations(engine, task, /*keep_cache=*/true);
    results["without it"] = MeasureConversations(engine, task, /*keep_cache=*/false);
    std::cout << results << "\n";
    return;
  }
  wire::StepReply reply;
  for (int round = 0; round < task["rounds"]; ++round) {
    const absl::Time start = absl::Now();
    reply = generate(task["new_tokens"], round);
    nlohmann::json result = {{"seconds", absl::ToDoubleSeconds(absl::Now() - start)}};
    for (const wire::Completion& completion : reply.completions())
      result["lengths"].push_back(completion.tokens_size());
    results["rounds"].push_back(result);
  }
  // The profiles come after the times have been printed, so that a failure in them loses none.
  std::cout << results << std::endl;  // NOLINT(performance-avoid-endl)
  if (task["profile"]) {
    const auto print = [](const char* work, nlohmann::json profile) {
      profile["work"] = work;
      std::cout << profile << std::endl;  // NOLINT(performance-avoid-endl)
    };
    print("a prefill and 16 tokens", ProfileKernels(mesh.device, [&] { generate(16, 0); }));
    print("one micro-batch, forward and backward",
          ProfileTraining(weights, mesh, StepOf(task, 1, 0), reply));
  }
}

}  // namespace
}  // namespace rankherd

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const nlohmann::json task = nlohmann::json::parse(argv[1]);
  if (task.contains("kernels")) return rankherd::CheckAndTimeKernels(task["tiny"]);
  rankherd::Measure(task);
}
