// Generation with windows and recurrent states, and the replay of a rollout's routing.
#include "tests/model/generation_fixture.h"
#include "worker/memory/memory_meter.h"

namespace rankherd {
namespace {

class Family : public Generation {
 protected:
  static nlohmann::json Greedy() {
    return ValueOrThrow(ReadJsonObject(folder() / "expected.json"))["greedy"];
  }

  // The prompt is several windows and chunks long, and no token stops the response.
  static wire::GenerationRequest LongRequest(int samples, int new_tokens) {
    wire::GenerationRequest request = RaggedRequests(samples)[0];
    const auto prompt = Greedy()["prompt"].get<std::vector<int32_t>>();
    request.mutable_tokens()->Assign(prompt.begin(), prompt.end());
    request.mutable_sampling()->clear_stop_tokens();
    request.mutable_sampling()->set_max_new_tokens(new_tokens);
    return request;
  }
};

TEST_P(Family, GreedyGenerationIsThatOfTransformers) {
  wire::GenerationRequest request = LongRequest(1, 40);
  request.mutable_sampling()->set_top_k(1);
  EXPECT_THAT(Generate(Load(), {request}).at(0).tokens(),
              testing::ElementsAreArray(Greedy()["response"].get<std::vector<int32_t>>()));
}

TEST_P(Family, TheSamplersLogProbsAreTheTrainers) {
  Requests requests = RaggedRequests(2);
  requests[0] = LongRequest(2, 20);
  ExpectTrainersLogProbs(Load(), requests, 1e-4,
                         {.cache_bytes = 1 << 30, .graphs = true, .prefill_tokens = 100});
}

TEST_P(Family, ACacheThatIsSharedOrTightChangesNothing) { ExpectCacheToChangeNothing(); }

TEST_P(Family, LaterSamplesAndTurnsComputeOnlyTheirNewTokens) {
  const Weights weights = Load();
  Engine engine(weights, mesh_, {.cache_bytes = 1 << 30, .page_tokens = 4});
  wire::GenerationRequest request = LongRequest(3, 1);
  request.set_retain(true);
  EXPECT_EQ(engine.Step(StepWith({request})).computed_tokens(), 150);
  request.mutable_random_streams()->Truncate(1);
  request.mutable_sampling()->set_max_new_tokens(6);
  for (int turn = 0; turn < 2; ++turn) {
    const wire::StepReply reply = engine.Step(StepWith({request}));
    EXPECT_EQ(reply.computed_tokens(), 6 + 4 * turn);
    ExpectSameCompletions(CompletionsOf({reply}), Uncached(weights, {request}));
    request.mutable_tokens()->MergeFrom(reply.completions(0).tokens());
    for (int i = 0; i < 4; ++i) request.add_tokens(100);
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Family,
                         testing::Combine(testing::ValuesIn(Families()),
                                          testing::Values("cpu", "cuda:0")),
                         ModelAndDeviceName);

using BoundedCache = Family;

TEST_P(BoundedCache, ItDoesNotGrowAtTenTimesTheLength) {
  ModelConfig config = ValueOrThrow(ReadModelConfig(folder()));
  std::erase_if(config.layers, [](const LayerSpec& layer) {
    const auto* attention = std::get_if<AttentionSpec>(&layer.mixer);
    return attention != nullptr && !attention->window;
  });
  Weights weights = Weights::Zeros(WeightLayout(config), Options());
  Update(weights);
  const auto held_after = [&](int new_tokens) {
    const MemoryMeter memory(mesh_.device);
    const int64_t before = memory.Read().held_bytes();
    wire::GenerationRequest request = LongRequest(2, new_tokens);
    request.mutable_tokens()->Truncate(16);
    Engine engine(weights, mesh_, {.cache_bytes = 1 << 30, .page_tokens = 4});
    EXPECT_EQ(engine.Step(StepWith({request})).completions(0).tokens_size(), new_tokens);
    return memory.Read().held_bytes() - before;
  };
  const int64_t held = held_after(24);
  EXPECT_GT(held, 0);
  // The allocator rounds a block up by a few bytes that vary. One more page would be over 2%.
  EXPECT_NEAR(held_after(240), held, 0.01 * static_cast<double>(held));
}

INSTANTIATE_TEST_SUITE_P(Each, BoundedCache,
                         testing::Combine(testing::Values("gemma3", "qwen3_5_moe"),
                                          testing::Values("cpu")),
                         ModelAndDeviceName);

class RoutingReplay : public Generation {
 protected:
  static std::vector<float> Replayed(const Weights& weights, const wire::GenerationRequest& request,
                                     const wire::Completion& completion, SequenceRouting routing) {
    wire::LogProbsRequest scoring;
    scoring.set_temperature(request.sampling().temperature());
    const std::vector<SampleView> sample = {{request.tokens(), completion.tokens()}};
    const Replay replay = {RoutingBytesPerToken(weights.layout->config.choices_per_token()),
                           {&routing, 1}};
    *scoring.add_micro_batches() =
        PlanBatches(ToSequences(sample), 1, 4096, 1, replay)[0].micro_batches[0];
    const wire::LogProbs scored = ComputeLogProbs(weights, Alone(), scoring);
    return {scored.values().begin(), scored.values().end()};
  }

  static float LargestGap(const std::vector<float>& a, std::span<const float> b) {
    float gap = 0;
    for (size_t i = 0; i < a.size(); ++i) gap = std::max(gap, std::abs(a[i] - b[i]));
    return gap;
  }
};

// The trainer's router is made to differ from the rollout's only in whom it chooses. A sigmoid
// router has a bias for that, and so the replay must undo all of the difference.
TEST_P(RoutingReplay, TheTrainerVisitsTheExpertsThatTheRolloutVisited) {
  const Weights weights = Load();
  const Weights biased = Load();
  for (size_t block = 0; block < biased.blocks.size(); ++block) {
    if (biased.layout->blocks[block].is_constant) biased.blocks[block].narrow(0, 0, 3).add_(5);
  }
  Requests requests = RaggedRequests(3);
  for (wire::GenerationRequest& request : requests)
    request.mutable_sampling()->set_reports_routing(true);
  const int64_t token_bytes = RoutingBytesPerToken(weights.layout->config.choices_per_token());
  Engine engine(
      weights, mesh_,
      {.cache_bytes = 1 << 30, .graphs = true, .page_tokens = 4, .records_routing = true});
  // The second round takes the prompts from the prefix cache.
  for (int round = 0; round < 2; ++round) {
    const std::vector<wire::Completion> all = CompletionsOf({engine.Step(StepWith(requests))});
    float unreplayed_gap = 0;
    for (const wire::Completion& own : all) {
      const wire::GenerationRequest& request = requests[own.request()];
      const std::string_view first = all[3 * own.request()].routing();
      const std::string_view prompt = first.substr(0, request.tokens_size() * token_bytes);
      const SequenceRouting routing = {own.sample() == 0 ? "" : prompt, own.routing()};
      ASSERT_EQ(std::ssize(routing.start) + std::ssize(routing.rest),
                (request.tokens_size() + own.tokens_size() - 1) * token_bytes);
      EXPECT_LT(LargestGap(Replayed(biased, request, own, routing), own.logprobs()), 1e-4);
      unreplayed_gap =
          std::max(unreplayed_gap, LargestGap(Replayed(biased, request, own, {}), own.logprobs()));
    }
    EXPECT_EQ(unreplayed_gap > 0.01, std::get<0>(GetParam()) == "glm4_moe");
  }
}

TEST_P(RoutingReplay, OtherExpertsGiveOtherLogProbsAndAnUnknownOneIsRefused) {
  const Weights weights = Load();
  const ModelConfig& config = weights.layout->config;
  const wire::GenerationRequest request = RaggedRequests(1)[2];
  const wire::Completion own = Generate(weights, {request}).at(0);
  const auto with_experts_from = [&](int64_t first) {
    const at::Tensor experts =
        (at::arange(99 * config.choices_per_token()) % config.experts()->per_token + first)
            .to(at::kShort);
    return Replayed(weights, request, own,
                    {{static_cast<const char*>(experts.const_data_ptr()), experts.nbytes()}});
  };
  EXPECT_GT(LargestGap(with_experts_from(0), own.logprobs()), 1e-3);
  EXPECT_ANY_THROW(with_experts_from(config.experts()->count - 1));
}

INSTANTIATE_TEST_SUITE_P(Each, RoutingReplay,
                         testing::Combine(testing::Values("qwen3_moe", "glm4_moe", "qwen3_5_moe"),
                                          testing::Values("cpu", "cuda:0")),
                         ModelAndDeviceName);

}  // namespace
}  // namespace rankherd
