// Times the rollout's generator alone, for generation.py: bench-generate TASK. TASK and each line
// that it prints are JSON. On request it also profiles generation, and training on what was
// generated.
#include <iostream>

#include "absl/time/clock.h"
#include "batch/batch_plan.h"
#include "batch/work_sizes.h"
#include "bench/kernel_profile.h"
#include "nlohmann/json.hpp"
#include "runtime/exception.h"
#include "worker/checkpoint/load.h"
#include "worker/executor/executor.h"
#include "worker/memory/device.h"
#include "worker/policy/loss.h"
#include "worker/rollout/generator.h"

namespace rankherd {
namespace {

wire::GenerateRequest RequestOf(const nlohmann::json& task, int new_tokens, uint64_t round) {
  wire::GenerateRequest request;
  wire::Sampling& sampling = *request.mutable_sampling();
  sampling.set_max_new_tokens(new_tokens);
  sampling.set_temperature(1);
  sampling.set_top_p(1);
  for (const int token : task["stop_tokens"]) sampling.add_stop_tokens(token);
  for (const nlohmann::json& tokens : task["prompts"]) {
    request.add_prompts()->mutable_tokens()->Add(tokens.begin(), tokens.end());
    for (int sample = 0; sample < task["samples"]; ++sample) {
      wire::GenerateRequest::Sequence& sequence = *request.add_sequences();
      sequence.set_prompt(request.prompts_size() - 1);
      sequence.set_random_stream(round << 32 | request.sequences_size());
    }
  }
  return request;
}

// With the gradients, micro-batches of this size leave a 7B model on one GPU of 80 GB.
constexpr int64_t kProfiledTokens = 4096;

nlohmann::json ProfileTraining(const Weights& weights, const DeviceMesh& mesh,
                               const wire::GenerateRequest& request,
                               const wire::GenerateReply& reply) {
  std::vector<SampleView> samples;
  for (const wire::Completion& completion : reply.completions()) {
    const int prompt = request.sequences(completion.sequence()).prompt();
    samples.push_back({.prompt = request.prompts(prompt).tokens(),
                       .response = completion.tokens(),
                       .weight = 1e-4,
                       .advantage = 1});
  }
  MicroBatches batches;
  *batches.Add() = PlanBatches(samples, /*ranks=*/1, kProfiledTokens).front().micro_batches.front();
  const auto loss = [](const wire::MicroBatch& batch, const at::Tensor& logprobs,
                       const at::Tensor& entropy) {
    return GrpoLoss(logprobs, entropy, batch, wire::BackwardRequest()).total;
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

void Measure(const nlohmann::json& task) {
  const DeviceMesh mesh = {.device = UseDevice(task["device"] == "cuda" ? "cuda:0" : "cpu")};
  const Weights weights = ValueOrThrow(
      LoadWeights(task["model"].get<std::string>(),
                  at::TensorOptions(mesh.device)
                      .dtype(task["precision"] == "bf16" ? at::kBFloat16 : at::kFloat)));
  const double cache =
      DefaultCacheFraction(mesh.device.is_cuda()) * static_cast<double>(TotalMemory(mesh.device));
  const auto generate = [&](int new_tokens, int round) {
    return ValueOrThrow(GenerateCompletions(
        weights, mesh, RequestOf(task, new_tokens, round),
        {.cache_bytes = static_cast<int64_t>(cache), .graphs = task["graphs"]}));
  };
  generate(2, 0);
  nlohmann::json results;
  wire::GenerateReply reply;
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
          ProfileTraining(weights, mesh, RequestOf(task, 1, 0), reply));
  }
}

}  // namespace
}  // namespace rankherd

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  rankherd::Measure(nlohmann::json::parse(argv[1]));
}
