// The rollout's generator alone, for generation.py: bench-generate TASK. Both TASK and what it
// prints are JSON.
#include <iostream>

#include "absl/time/clock.h"
#include "common/exception.h"
#include "nlohmann/json.hpp"
#include "plan/work_sizes.h"
#include "worker/checkpoint/load.h"
#include "worker/model/device.h"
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

nlohmann::json TimeRounds(const nlohmann::json& task) {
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
  nlohmann::json rounds;
  for (int round = 0; round < task["rounds"]; ++round) {
    const absl::Time start = absl::Now();
    const wire::GenerateReply reply = generate(task["new_tokens"], round);
    nlohmann::json result = {{"seconds", absl::ToDoubleSeconds(absl::Now() - start)}};
    for (const wire::Completion& completion : reply.completions())
      result["lengths"].push_back(completion.tokens_size());
    rounds.push_back(result);
  }
  return rounds;
}

}  // namespace
}  // namespace rankherd

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  std::cout << rankherd::TimeRounds(nlohmann::json::parse(argv[1])) << "\n";
}
