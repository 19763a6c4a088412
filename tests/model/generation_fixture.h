// The fixture for tests of the generation engine.
#pragma once

#include "absl/strings/match.h"
#include "tests/model/fixtures.h"
#include "tests/support/requests.h"
#include "worker/executor/executor.h"
#include "worker/rollout/engine.h"

namespace rankherd {

inline const EngineOptions kAmpleCache = {.cache_bytes = 1 << 30};

class Generation : public TinyModel {
 protected:
  static std::vector<wire::Completion> Generate(const Weights& weights, const Requests& requests,
                                                const EngineOptions& options = kAmpleCache) {
    const DeviceMesh mesh = Alone();
    return CompletionsOf({Engine(weights, mesh, options).Step(StepWith(requests))});
  }

  // Returns the trainer's log-probs of a completion. It uses no cache.
  static std::vector<float> Scored(const Weights& weights, const wire::GenerationRequest& request,
                                   const wire::Completion& completion) {
    wire::LogProbsRequest scoring;
    scoring.set_temperature(request.sampling().temperature());
    const std::vector<SampleView> sample = {{request.tokens(), completion.tokens()}};
    *scoring.add_micro_batches() = PlanBatches(ToSequences(sample), 1, 4096)[0].micro_batches[0];
    const wire::LogProbs scored = ComputeLogProbs(weights, Alone(), scoring);
    return {scored.values().begin(), scored.values().end()};
  }

  static void ExpectTrainersLogProbs(const Weights& weights, const Requests& requests,
                                     float tolerance, const EngineOptions& options = kAmpleCache) {
    for (const wire::Completion& completion : Generate(weights, requests, options)) {
      EXPECT_THAT(completion.logprobs(),
                  testing::Pointwise(testing::FloatNear(tolerance),
                                     Scored(weights, requests[completion.request()], completion)));
    }
  }

  // Each sample is generated alone by a new engine, so it shares nothing with any other.
  static std::vector<wire::Completion> Uncached(const Weights& weights, const Requests& requests) {
    std::vector<wire::Completion> all;
    for (const wire::GenerationRequest& request : requests) {
      for (const uint64_t stream : request.random_streams()) {
        wire::GenerationRequest one = request;
        one.clear_random_streams();
        one.add_random_streams(stream);
        all.push_back(Generate(weights, {one}).at(0));
      }
    }
    return all;
  }

  static int64_t BytesPerToken(const Weights& weights) {
    const CachePlan plan = KvCache::PlanFor(weights, /*page_tokens=*/1);
    return plan.BytesOfOne(CacheKind::kFull) + plan.BytesOfOne(CacheKind::kWindow);
  }

  // Generates with caches that are ample or tight, in chunks, and with graphs.
  void ExpectCacheToChangeNothing() const {
    const Weights weights = Load();
    Requests requests = RaggedRequests(4);
    // One prompt repeats another, one is a prefix of another, and one leaves another in mid-page.
    for (const int shared : {23, 11, 14}) {
      wire::GenerationRequest request = requests[2];
      request.set_id(std::ssize(requests));
      request.mutable_tokens()->Truncate(shared);
      while (shared == 14 && request.tokens_size() < 19) request.add_tokens(77);
      request.mutable_sampling()->set_top_k(shared);
      requests.push_back(request);
    }
    const std::vector<wire::Completion> truth = Uncached(weights, requests);
    const int64_t tight = 40 * BytesPerToken(weights);
    for (const EngineOptions& options :
         {kAmpleCache,
          {.cache_bytes = tight, .least_cache_tokens = 34, .page_tokens = 2},
          {.cache_bytes = 1 << 30, .page_tokens = 4, .prefill_tokens = 5},
          {.cache_bytes = 1 << 30, .graphs = true, .page_tokens = 4},
          {.cache_bytes = tight, .least_cache_tokens = 34, .graphs = true, .page_tokens = 2}}) {
      Engine engine(weights, mesh_, options);
      // The second round finds whatever the first one has left in the cache.
      for (int round = 0; round < 2; ++round)
        ExpectSameCompletions(CompletionsOf({engine.Step(StepWith(requests))}), truth);
      testing::internal::CaptureStderr();
      engine.Release();
      const bool was_full =
          absl::StrContains(testing::internal::GetCapturedStderr(), "the KV cache was full");
      EXPECT_EQ(was_full, options.cache_bytes == tight);
    }
  }

  static void Update(Weights& weights) {
    at::manual_seed(0);
    for (const at::Tensor& block : weights.blocks) block.add_(at::randn_like(block) * 0.02);
    ++weights.version;
  }

  void SetUp() override {
    TinyModel::SetUp();
    if (!IsSkipped() && !HasFatalFailure()) mesh_ = Alone();
  }

  DeviceMesh mesh_;
};

}  // namespace rankherd
