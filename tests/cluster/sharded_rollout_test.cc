// Generation with sharded weights, and their way there from any layout of the policy.
#include "tests/cluster/case_journal.h"
#include "tests/cluster/trial.h"

namespace rankherd {
namespace {

// So many stop tokens that sequences end at different times.
wire::GenerateRequest PromptsToComplete(int sequences, int max_new_tokens, int stop_tokens) {
  wire::GenerateRequest request;
  request.mutable_sampling()->set_max_new_tokens(max_new_tokens);
  request.mutable_sampling()->set_temperature(0.6);
  request.mutable_sampling()->set_top_p(1);
  for (int token = 0; token < stop_tokens; ++token)
    request.mutable_sampling()->add_stop_tokens(token);
  Dice dice(0);
  for (const int length : {9, 1, 23}) {
    wire::GenerateRequest::Prompt& prompt = *request.add_prompts();
    for (int i = 0; i < length; ++i) prompt.add_tokens(dice.Roll(0, 299));
  }
  for (int i = 0; i < sequences; ++i) {
    wire::GenerateRequest::Sequence& sequence = *request.add_sequences();
    sequence.set_prompt(i * 3 / sequences);
    sequence.set_random_stream(i);
  }
  return request;
}

std::vector<wire::Completion> OnOneRank(const fs::path& model,
                                        const std::vector<wire::GenerateRequest>& requests) {
  Trial trial(model, {});
  trial.StartRollout({}, 0);
  std::vector<wire::Completion> all;
  for (const wire::GenerateRequest& request : requests)
    std::ranges::copy(trial.Generate({request}), std::back_inserter(all));
  return all;
}

void ExpectSameCompletions(const std::vector<wire::Completion>& found,
                           const std::vector<wire::Completion>& truth) {
  ASSERT_EQ(found.size(), truth.size());
  for (size_t i = 0; i < truth.size(); ++i) {
    EXPECT_THAT(found[i].tokens(), testing::ElementsAreArray(truth[i].tokens()));
    EXPECT_THAT(found[i].logprobs(),
                testing::Pointwise(testing::FloatNear(1e-4), truth[i].logprobs()));
  }
}

TEST(InMeshRollout, RanksThatShareWeightsMayEndAtAnyTimeOrHaveNothingToDo) {
  const std::vector<wire::GenerateRequest> by_replica = {
      PromptsToComplete(2, 2, 0), PromptsToComplete(1, 50, 0), PromptsToComplete(0, 9, 0)};
  const std::vector<wire::Completion> truth = OnOneRank(Fixture("qwen2"), by_replica);
  ASSERT_EQ(truth.back().tokens_size(), 50);
  for (const int tp : {1, 2}) {
    const Mesh mesh = {.dp = 3, .tp = tp, .zero = 3};
    std::vector<wire::GenerateRequest> requests(mesh.ranks());
    for (int rank = 0; rank < mesh.ranks(); ++rank)
      requests[rank] = by_replica[mesh.dp_index(rank)];
    Trial trial(Fixture("qwen2"), {mesh});
    trial.StartRollout(mesh, 0);
    ExpectSameCompletions(trial.Generate(requests), truth);
  }
}

// Generate, update, sync, generate, save, load.
void ExpectUpdateToReachRollout(const std::string& model, const Mesh& policy, const Mesh& rollout,
                                int64_t bucket_bytes) {
  RunCase(absl::StrCat(model, " from ", Describe(policy), " to ", Describe(rollout)), [&] {
    wire::GenerateRequest request = PromptsToComplete(7, 6, 30);
    const Samples samples = Samples::OfFixture(model);
    // Only the last replicas get that prompt.
    if (const std::span images = samples.views().front().images; !images.empty()) {
      AddImage(images[0], 0, 2 - images[0].start, *request.mutable_prompts(2)->mutable_images());
      (*request.mutable_pixels())[0] = images[0].pixels;
    }
    const TemporaryFolder saved;
    std::vector<wire::Completion> before;
    std::vector<wire::Completion> after;
    {
      Trial trial(Fixture(model), {policy});
      trial.StartRollout(rollout, bucket_bytes);
      before = trial.Generate(Unshared(SplitSequences(request, rollout)));
      trial.Backward(samples);
      trial.Update();
      after = trial.Generate(Unshared(SplitSequences(request, rollout)));
      fs::copy(trial.ExportWeights(), saved.path());
    }
    EXPECT_GT(std::abs(after[0].logprobs(0) - before[0].logprobs(0)), 1e-3);
    ExpectSameCompletions(before, OnOneRank(Fixture(model), {request}));
    ExpectSameCompletions(after, OnOneRank(saved.path(), {request}));

    // Adam's first step is its rate or nothing for each weight, and rounding decides a few of them.
    Trial alone(Fixture(model), {});
    alone.Backward(samples);
    alone.Update();
    EXPECT_LT(WorstError(ReadTensors(saved.path()), ReadTensors(alone.ExportWeights()), 1).first,
              1e-3);
  });
}

TEST(InMeshRollout, TiedEmbeddingsStayOneParameter) {
  ExpectUpdateToReachRollout("wide", {.dp = 2, .tp = 2, .zero = 3}, {.tp = 4}, 4096);
  ExpectUpdateToReachRollout("qwen2", {.dp = 4, .zero = 1}, {.dp = 2, .tp = 2, .zero = 3}, 1 << 20);
}

TEST(InMeshRollout, StagesExpertsAndTowersReachIt) {
  ExpectUpdateToReachRollout("qwen3_moe", {.dp = 2, .tp = 2, .pp = 2, .ep = 4}, {.dp = 2, .tp = 4},
                             4096);
  ExpectUpdateToReachRollout("qwen3_moe", {.tp = 2, .ep = 2}, {.tp = 2}, 0);
  ExpectUpdateToReachRollout("qwen3_vl_moe", {.dp = 4, .zero = 3, .ep = 2},
                             {.dp = 2, .tp = 2, .zero = 3}, 1 << 20);
  ExpectUpdateToReachRollout("qwen2_5_vl", {.pp = 3}, {.dp = 3, .zero = 3}, 1 << 20);
}

TEST(InMeshRollout, WeightsGetFromRandomLayoutsToRandomLayouts) {
  for (int seed = 0; seed < 6; ++seed) {
    Dice dice(seed);
    const int ranks = 4 << dice.Roll(0, 1);
    Mesh policy = {.tp = 1 << dice.Roll(0, 2), .zero = dice.Roll(0, 3)};
    policy.cp = std::min(1 << dice.Roll(0, 1), ranks / policy.tp);
    policy.dp = ranks / policy.ranks();
    Mesh rollout = {.tp = 1 << dice.Roll(0, 2), .zero = 3 * dice.Roll(0, 1)};
    rollout.dp = ranks / rollout.tp;
    ExpectUpdateToReachRollout(seed % 2 == 0 ? "llama" : "wide", policy, rollout,
                               dice.Roll(5000, 50000));
  }
}

}  // namespace
}  // namespace rankherd
