#include <set>

#include "absl/strings/match.h"
#include "tests/model/fixtures.h"
#include "worker/executor/executor.h"
#include "worker/memory/memory_meter.h"
#include "worker/rollout/generator.h"
#include "worker/rollout/kv_cache.h"
#include "worker/rollout/sampler.h"

namespace rankherd {
namespace {

const GenerateOptions kAmpleCache = {.cache_bytes = 1 << 30};

class Generation : public TinyModel {
 protected:
  // Prompts of different lengths, and so many stop tokens that sequences end at different times.
  static wire::GenerateRequest RaggedRequest() {
    wire::GenerateRequest request;
    request.mutable_sampling()->set_max_new_tokens(12);
    request.mutable_sampling()->set_temperature(0.6);
    request.mutable_sampling()->set_top_p(1);
    for (int token = 0; token < 30; ++token) request.mutable_sampling()->add_stop_tokens(token);
    Dice dice(0);
    for (const int length : {9, 1, 23}) {
      wire::GenerateRequest::Prompt& prompt = *request.add_prompts();
      for (int i = 0; i < length; ++i) prompt.add_tokens(dice.Roll(0, 299));
      for (int sample = 0; sample < 5; ++sample) {
        wire::GenerateRequest::Sequence& sequence = *request.add_sequences();
        sequence.set_prompt(request.prompts_size() - 1);
        sequence.set_random_stream(request.sequences_size());
      }
    }
    return request;
  }

  // The largest gap between the sampler's log-probs and the trainer's.
  static double Drift(const Weights& weights, const wire::GenerateRequest& request,
                      const GenerateOptions& options = kAmpleCache) {
    const wire::GenerateReply reply =
        ValueOrThrow(GenerateCompletions(weights, Alone(), request, options));
    std::vector<SampleView> samples;
    std::vector<float> sampled;
    for (int i = 0; i < reply.completions_size(); ++i) {
      const wire::Completion& completion = reply.completions(i);
      samples.push_back(
          {request.prompts(request.sequences(i).prompt()).tokens(), completion.tokens()});
      sampled.insert(sampled.end(), completion.logprobs().begin(), completion.logprobs().end());
    }
    wire::LogProbsRequest scoring;
    scoring.set_temperature(request.sampling().temperature());
    *scoring.add_micro_batches() = PlanBatches(samples, 1, 4096)[0].micro_batches[0];
    const at::Tensor scored =
        ToTensor(ComputeLogProbs(weights, Alone(), scoring).values(), at::kFloat);
    return (scored - ToTensor(sampled, at::kFloat)).abs().max().item<double>();
  }
};

TEST_P(Generation, TheSamplersLogProbsAreTheTrainersWhateverTheFilters) {
  wire::GenerateRequest request = RaggedRequest();
  EXPECT_LT(Drift(Load(), request), 1e-4);
  request.mutable_sampling()->set_temperature(1.5);
  request.mutable_sampling()->set_top_k(2);
  EXPECT_LT(Drift(Load(), request), 1e-4);
  // Logits of about 4 are rounded to 2^-6 in bf16, once on each side and after differing sums.
  EXPECT_LT(Drift(Load(at::kBFloat16), request), 0.1);
  EXPECT_LT(Drift(Load(at::kBFloat16), request, {.cache_bytes = 1 << 30, .graphs = true}), 0.1);
}

TEST_P(Generation, ASequenceEndsAtItsFirstStopTokenOrItsLimit) {
  const wire::GenerateReply reply =
      ValueOrThrow(GenerateCompletions(Load(), Alone(), RaggedRequest(), kAmpleCache));
  std::set<int> lengths;
  for (const wire::Completion& completion : reply.completions()) {
    const auto stop =
        std::ranges::find_if(completion.tokens(), [](int token) { return token < 30; });
    EXPECT_EQ(completion.tokens().end() - stop, completion.stopped() ? 1 : 0);
    EXPECT_TRUE(completion.stopped() || completion.tokens_size() == 12);
    lengths.insert(completion.tokens_size());
  }
  EXPECT_GE(lengths.size(), 4);
}

TEST_P(Generation, ASequenceIsTheSameAloneOrPreemptedOrReplayedAsInOneBatch) {
  const Weights weights = Load();
  const wire::GenerateReply together =
      ValueOrThrow(GenerateCompletions(weights, Alone(), RaggedRequest(), kAmpleCache));
  const int64_t tight = 40 * KvCache::BytesPerToken(weights);
  for (const GenerateOptions& options :
       {GenerateOptions{.cache_bytes = 0},
        {.cache_bytes = tight, .page_tokens = 2},
        {.cache_bytes = 1 << 30, .graphs = true, .page_tokens = 4}}) {
    testing::internal::CaptureStderr();
    const auto reply = GenerateCompletions(weights, Alone(), RaggedRequest(), options);
    EXPECT_EQ(absl::StrContains(testing::internal::GetCapturedStderr(), "the KV cache was full"),
              options.cache_bytes == tight);
    ASSERT_EQ(ValueOrThrow(reply).completions_size(), 15);
    for (int i = 0; i < 15; ++i) {
      EXPECT_THAT(reply->completions(i).tokens(),
                  testing::ElementsAreArray(together.completions(i).tokens()));
      EXPECT_THAT(reply->completions(i).logprobs(),
                  testing::Pointwise(testing::FloatNear(1e-4), together.completions(i).logprobs()));
    }
  }
}

TEST_P(Generation, TopPAndTheDrawAreThoseOfAFullSortInALargeVocabulary) {
  at::manual_seed(0);
  // From flat rows to sharp ones.
  const at::Tensor probs =
      (at::randn({24, 5003}) * at::linspace(0.1, 8, 24).unsqueeze(1)).softmax(1).to(Options());
  const at::Tensor uniforms = at::rand({24}, at::kDouble).to(probs.device());
  const at::Tensor descending = std::get<0>(probs.sort(1, /*descending=*/true));
  const at::Tensor last = (descending.cumsum(1, at::kDouble) < 0.9).sum(1, /*keepdim=*/true);
  const at::Tensor kept = probs * (probs >= descending.gather(1, last));
  const at::Tensor mass = kept.cumsum(1, at::kDouble);
  const at::Tensor expected = (mass <= uniforms.unsqueeze(1) * mass.slice(1, -1)).sum(1);

  wire::Sampling sampling;
  sampling.set_top_p(0.9);
  EXPECT_TRUE(SampleTokens(probs, uniforms, sampling).squeeze(1).equal(expected));
  EXPECT_TRUE(probs.equal(kept));
}

TEST_P(Generation, TokensAreDrawnInProportionAmongThoseThatTheFiltersKeep) {
  // Evenly spaced uniforms give each token exactly its share.
  const auto counts = [&](int top_k, double top_p, int draws) {
    wire::Sampling sampling;
    sampling.set_top_k(top_k);
    sampling.set_top_p(top_p);
    const at::Tensor probs =
        ToTensor(std::vector<float>{0.1, 0, 0.4, 0.2, 0.3}, Options()).repeat({draws, 1});
    const at::Tensor uniforms = (at::arange(draws, Options(at::kDouble)) + 0.5) / draws;
    const at::Tensor found =
        SampleTokens(probs, uniforms, sampling).flatten().cpu().bincount({}, 5);
    return std::vector(found.const_data_ptr<int64_t>(), found.const_data_ptr<int64_t>() + 5);
  };
  EXPECT_THAT(counts(0, 1, 100), ElementsAre(10, 0, 40, 20, 30));
  EXPECT_THAT(counts(99, 1, 100), ElementsAre(10, 0, 40, 20, 30));
  EXPECT_THAT(counts(2, 1, 70), ElementsAre(0, 0, 40, 0, 30));
  EXPECT_THAT(counts(0, 0.75, 90), ElementsAre(0, 0, 40, 20, 30));
  EXPECT_THAT(counts(0, 0.01, 10), ElementsAre(0, 0, 10, 0, 0));
  // Top-p counts shares of what top-k left: 0.7 of 0.9 is over 0.75.
  EXPECT_THAT(counts(3, 0.75, 70), ElementsAre(0, 0, 40, 0, 30));
}

TEST_P(Generation, GreedyDecodingTakesTheFirstLargestLogitWhateverIsDrawn) {
  // In the second row, the two largest have the same probability in fp32.
  const at::Tensor logits = ToTensor(std::vector<float>{0, 3, 1, 3, 0, 1e-9, -1, -1}, Options())
                                .view({2, 4})
                                .repeat({8, 1});
  wire::Sampling greedy;
  greedy.set_top_k(1);
  greedy.set_top_p(1);
  const at::Tensor uniforms = at::arange(16, Options(at::kDouble)) / 16;
  const at::Tensor drawn = SampleVocabParallel(ProcessGroup(), logits.clone(), 4, uniforms, greedy);
  EXPECT_TRUE(drawn.select(1, 0).eq(1).all().item<bool>()) << drawn;
  EXPECT_TRUE(drawn.select(1, 1).allclose(logits.to(at::kDouble).log_softmax(1).select(1, 1)));
}

TEST_P(Generation, TheCacheIsGoneOnceItReturns) {
  const Weights weights = Load();
  wire::GenerateRequest request = RaggedRequest();
  // cuBLAS keeps a workspace from its first use.
  ASSERT_OK(GenerateCompletions(weights, Alone(), request, kAmpleCache));
  request.mutable_sampling()->set_max_new_tokens(10000);
  const MemoryMeter memory(Alone().device);
  const int64_t before = memory.Read().held_bytes();
  ASSERT_OK(GenerateCompletions(weights, Alone(), request, kAmpleCache));
  EXPECT_GT(memory.Read().peak_bytes() - before, 10 << 20);
  EXPECT_EQ(memory.Read().held_bytes(), before);
}

TEST_P(Generation, WeightsWithANanGiveAnErrorAndNoTokens) {
  const Weights weights = Load();
  weights.Block(weights.layout->head_block())[Param::kFinalNorm].fill_(NAN);
  EXPECT_THAT(GenerateCompletions(weights, Alone(), RaggedRequest(), kAmpleCache),
              FailsWith("not finite"));
}

INSTANTIATE_TEST_SUITE_P(Each, Generation, EveryModelAndDevice(), ModelAndDeviceName);

}  // namespace
}  // namespace rankherd
