#include <set>

#include "tests/model/generation_fixture.h"
#include "worker/memory/memory_meter.h"

namespace rankherd {
namespace {

TEST_P(Generation, TheSamplersLogProbsAreTheTrainersWhateverTheFilters) {
  Requests requests = RaggedRequests(5);
  requests[0].mutable_sampling()->set_temperature(1.5);
  requests[0].mutable_sampling()->set_top_k(2);
  requests[1].mutable_sampling()->set_min_p(0.3);
  ExpectTrainersLogProbs(Load(), requests, 1e-4);
  // Logits of about 4 are rounded to 2^-6 in bf16, once on each side and after differing sums.
  for (wire::GenerationRequest& request : requests)
    *request.mutable_sampling() = requests[0].sampling();
  ExpectTrainersLogProbs(Load(at::kBFloat16), requests, 0.1);
  ExpectTrainersLogProbs(Load(at::kBFloat16), requests, 0.1,
                         {.cache_bytes = 1 << 30, .graphs = true});
}

TEST_P(Generation, ASequenceEndsAtItsFirstStopTokenOrItsLimit) {
  std::set<int> lengths;
  for (const wire::Completion& completion : Generate(Load(), RaggedRequests(5))) {
    const auto stop =
        std::ranges::find_if(completion.tokens(), [](int token) { return token < 30; });
    EXPECT_EQ(completion.tokens().end() - stop, completion.stopped() ? 1 : 0);
    EXPECT_TRUE(completion.stopped() || completion.tokens_size() == 12);
    lengths.insert(completion.tokens_size());
  }
  EXPECT_GE(lengths.size(), 4);
}

TEST_P(Generation, AStopStringEndsASequenceEvenIfItSpansTokens) {
  const Weights weights = Load();
  Requests requests = {RaggedRequests(1)[0]};
  requests[0].mutable_sampling()->clear_stop_tokens();
  const wire::Completion whole = Generate(weights, requests).at(0);
  const std::string stop = absl::StrCat(whole.tokens(3), "><", whole.tokens(4), "><");
  requests[0].mutable_sampling()->add_stop_strings("never");
  requests[0].mutable_sampling()->add_stop_strings(stop);
  wire::StepRequest step = StepWith(requests);
  for (int token = 0; token < 300; ++token) step.add_token_texts(absl::StrCat("<", token, ">"));
  const wire::Completion cut = Engine(weights, mesh_, kAmpleCache).Step(step).completions(0);
  EXPECT_THAT(cut.tokens(), testing::ElementsAreArray(whole.tokens().data(), 6));
  EXPECT_EQ(cut.stop_string(), stop);
}

TEST_P(Generation, CachedAndUncachedSequencesAreTheSameUnderPreemptionChunksAndGraphs) {
  ExpectCacheToChangeNothing();
}

TEST_P(Generation, APrefixIsComputedOnceWithinABatchAndOnceForEachVersion) {
  Weights weights = Load();
  Requests requests(3, RaggedRequests(2)[2]);
  for (int i = 0; i < 3; ++i) {
    requests[i].set_id(i);
    requests[i].add_tokens(i);
    requests[i].mutable_sampling()->set_max_new_tokens(1);
  }
  Engine engine(weights, mesh_, kAmpleCache);
  EXPECT_EQ(engine.Step(StepWith(requests)).computed_tokens(), 23 + 3);
  const wire::StepReply again = engine.Step(StepWith(requests));
  EXPECT_EQ(again.computed_tokens(), 3);
  EXPECT_EQ(again.completions(0).cached_tokens(), 24);
  Update(weights);
  EXPECT_EQ(engine.Step(StepWith(requests)).computed_tokens(), 23 + 3);
}

TEST_P(Generation, EachTurnOfAConversationComputesOnlyItsNewTokens) {
  const Weights weights = Load();
  Engine engine(weights, mesh_, kAmpleCache);
  wire::GenerationRequest request = RaggedRequests(1)[0];
  request.set_retain(true);
  int64_t computed = 0;
  for (int turn = 0; turn < 8; ++turn) {
    for (int i = 0; i < 5; ++i) request.add_tokens(100 + turn);
    const wire::StepReply reply = engine.Step(StepWith({request}));
    ExpectSameCompletions(CompletionsOf({reply}), Uncached(weights, {request}));
    computed += reply.computed_tokens();
    request.mutable_tokens()->MergeFrom(reply.completions(0).tokens());
  }
  EXPECT_EQ(computed, request.tokens_size() - 1);
}

TEST_P(Generation, AfterAnUpdateInFlightEachTokenIsThatOfItsOwnVersion) {
  const Weights before = Load();
  Weights weights = Load();
  const Requests requests = RaggedRequests(4);
  Engine engine(weights, mesh_, kAmpleCache);
  const wire::StepReply early = engine.Step(StepWith(requests, /*max_passes=*/3));
  Update(weights);
  const wire::StepReply late = engine.Step(StepWith({}));
  ASSERT_EQ(early.completions_size() + late.completions_size(), 12);
  ASSERT_GT(late.completions_size(), 4);
  for (const wire::Completion& completion : late.completions()) {
    ASSERT_EQ(completion.versions_size(), 2);
    EXPECT_EQ(completion.versions(0).version(), before.version);
    EXPECT_EQ(completion.versions(0).tokens(), 3);
    EXPECT_EQ(completion.versions(1).version(), weights.version);
    EXPECT_EQ(completion.versions(1).tokens(), completion.tokens_size() - 3);
    const wire::GenerationRequest& request = requests[completion.request()];
    std::vector<float> truth = Scored(weights, request, completion);
    std::copy_n(Scored(before, request, completion).begin(), 3, truth.begin());
    EXPECT_THAT(completion.logprobs(), testing::Pointwise(testing::FloatNear(1e-4), truth));
  }
  ExpectSameCompletions(CompletionsOf({engine.Step(StepWith(requests))}),
                        Uncached(weights, requests));
}

TEST_P(Generation, RequestsJoinLeaveAndAreRefusedWithoutChangingTheOthers) {
  const Weights weights = Load();
  const Requests requests = RaggedRequests(3);
  Requests others(3, requests[0]);
  for (int i = 0; i < 3; ++i) others[i].set_id(10 + i);
  others[0].mutable_sampling()->clear_stop_tokens();
  others[1].mutable_sampling()->set_max_new_tokens(1000);
  others[2].add_tokens(300000);
  others.push_back(requests[0]);

  Engine engine(weights, mesh_, {.least_cache_tokens = 512, .page_tokens = 4});
  wire::StepReply first = engine.Step(StepWith(others, 2));
  using Failure = wire::StepReply::Failure;
  EXPECT_THAT(first.failures(),
              ElementsAre(testing::Property(&Failure::cause, HasSubstr("KV cache of 512 tokens")),
                          testing::Property(&Failure::cause, HasSubstr("vocabulary"))));
  first.clear_failures();
  wire::StepRequest joining = StepWith({requests[2]}, 1);
  joining.add_abort(10);
  const wire::StepReply second = engine.Step(joining);
  ExpectSameCompletions(CompletionsOf({first, second, engine.Step(StepWith({requests[1]}))}),
                        Uncached(weights, requests));
}

TEST_P(Generation, ReleaseGivesTheCachesMemoryBack) {
  const Weights weights = Load();
  Requests requests = RaggedRequests(5);
  Engine engine(weights, mesh_, kAmpleCache);
  // cuBLAS keeps a workspace from its first use.
  engine.Step(StepWith(requests));
  engine.Release();
  for (wire::GenerationRequest& request : requests)
    request.mutable_sampling()->set_max_new_tokens(10000);
  const MemoryMeter memory(mesh_.device);
  const int64_t before = memory.Read().held_bytes();
  engine.Step(StepWith(requests));
  EXPECT_GT(memory.Read().held_bytes() - before, 10 << 20);
  engine.Release();
  EXPECT_EQ(memory.Read().held_bytes(), before);
}

TEST_P(Generation, TheCacheHasRoomOnlyForTheSamplesThatAreStillRunning) {
  const Weights weights = Load();
  wire::GenerationRequest request = RaggedRequests(32)[0];
  request.mutable_sampling()->set_max_new_tokens(1000);
  for (int token = 30; token < 150; ++token) request.mutable_sampling()->add_stop_tokens(token);
  Engine engine(weights, mesh_, kAmpleCache);
  int unfinished = 32;
  wire::StepRequest step = StepWith({request}, 1);
  for (; unfinished > 12; step.clear_add()) unfinished -= engine.Step(step).completions_size();
  ASSERT_GT(unfinished, 0);

  const MemoryMeter memory(mesh_.device);
  const int64_t before = memory.Read().held_bytes();
  request.set_id(1);
  engine.Step(StepWith({request}, 1));
  EXPECT_LT(memory.Read().held_bytes() - before, 16'000 * BytesPerToken(weights));
}

TEST_P(Generation, WeightsWithANanGiveAnErrorAndNoTokens) {
  const Weights weights = Load();
  weights.Block(weights.layout->head_block())[Param::kFinalNorm].fill_(NAN);
  const wire::StepReply reply =
      Engine(weights, mesh_, kAmpleCache).Step(StepWith(RaggedRequests(5)));
  EXPECT_THAT(reply.completions(), IsEmpty());
  ASSERT_EQ(reply.failures_size(), 3);
  EXPECT_TRUE(reply.failures(0).non_finite());
}

INSTANTIATE_TEST_SUITE_P(Each, Generation, EveryModelAndDevice(), ModelAndDeviceName);

class ImageGeneration : public Generation {};

TEST_P(ImageGeneration, EqualTokensShareTheCacheOnlyIfTheirImagesAreEqualToo) {
  const Weights weights = Load();
  const Samples samples = Samples::OfFixture(std::get<0>(GetParam()));
  const PromptImage& image = samples.views().front().images[0];
  Requests requests(3, RaggedRequests(2)[2]);
  for (int i = 0; i < 3; ++i) {
    requests[i].set_id(i);
    AddImage(image, 0, 2 - image.start, *requests[i].mutable_images());
    requests[i].add_pixels(image.pixels);
  }
  std::ranges::reverse(*requests[1].mutable_pixels(0));
  const std::vector<wire::Completion> truth = Uncached(weights, requests);
  ASSERT_GT(std::abs(truth[0].logprobs(0) - truth[2].logprobs(0)), 1e-3);
  // Chunks of 5 tokens end inside the image.
  for (const int prefill_tokens : {5, 4096}) {
    const std::vector<wire::Completion> found =
        Generate(weights, requests, {.cache_bytes = 1 << 30, .prefill_tokens = prefill_tokens});
    ExpectSameCompletions(found, truth);
    EXPECT_EQ(found[2].cached_tokens(), 2);
    EXPECT_EQ(found[4].cached_tokens(), 23);
  }
}

INSTANTIATE_TEST_SUITE_P(Each, ImageGeneration,
                         testing::Combine(testing::Values("qwen2_5_vl", "qwen3_vl_moe"),
                                          testing::Values("cpu", "cuda:0")),
                         ModelAndDeviceName);

}  // namespace
}  // namespace rankherd
