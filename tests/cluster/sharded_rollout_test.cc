// Generation with sharded weights, and their way there from any layout of the policy.
#include "tests/cluster/case_journal.h"
#include "tests/cluster/trial.h"

namespace rankherd {
namespace {

std::vector<wire::Completion> OnOneRank(const fs::path& model, const Requests& requests) {
  Trial trial(model, {});
  trial.StartRollout({}, 0);
  return trial.Generate({requests});
}

std::vector<Requests> DealtOut(const Requests& requests, const Mesh& mesh) {
  std::vector<Requests> by_replica(mesh.dp);
  for (size_t i = 0; i < requests.size(); ++i) by_replica[i % mesh.dp].push_back(requests[i]);
  return by_replica;
}

TEST(InMeshRollout, RanksThatShareWeightsMayEndAtAnyTimeOrHaveNothingToDo) {
  Requests requests = RaggedRequests(2);
  requests.pop_back();
  for (wire::GenerationRequest& request : requests) request.mutable_sampling()->clear_stop_tokens();
  requests[0].mutable_sampling()->set_max_new_tokens(2);
  requests[1].mutable_sampling()->set_max_new_tokens(50);
  const std::vector<wire::Completion> truth = OnOneRank(Fixture("qwen2"), requests);
  ASSERT_EQ(truth.back().tokens_size(), 50);
  for (const int tp : {1, 2}) {
    const Mesh mesh = {.dp = 3, .tp = tp, .zero = 3};
    Trial trial(Fixture("qwen2"), {mesh});
    trial.StartRollout(mesh, 0);
    ExpectSameCompletions(trial.Generate(DealtOut(requests, mesh)), truth);
  }
}

// Generate, update, sync, generate, save, load.
void ExpectUpdateToReachRollout(const std::string& model, const Mesh& policy, const Mesh& rollout,
                                int64_t bucket_bytes) {
  RunCase(absl::StrCat(model, " from ", Describe(policy), " to ", Describe(rollout)), [&] {
    Requests requests = RaggedRequests(2);
    const Samples samples = Samples::OfFixture(model);
    // Only one replica gets that prompt.
    if (const std::span images = samples.views().front().images; !images.empty()) {
      AddImage(images[0], 0, 2 - images[0].start, *requests[2].mutable_images());
      requests[2].add_pixels(images[0].pixels);
    }
    const TemporaryFolder saved;
    std::vector<wire::Completion> before;
    std::vector<wire::Completion> after;
    {
      Trial trial(Fixture(model), {policy});
      trial.StartRollout(rollout, bucket_bytes);
      before = trial.Generate(DealtOut(requests, rollout));
      trial.Backward(samples);
      trial.Update();
      after = trial.Generate(DealtOut(requests, rollout));
      fs::copy(trial.ExportWeights(), saved.path());
    }
    EXPECT_GT(std::abs(after[0].logprobs(0) - before[0].logprobs(0)), 1e-3);
    ExpectSameCompletions(before, OnOneRank(Fixture(model), requests));
    ExpectSameCompletions(after, OnOneRank(saved.path(), requests));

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

TEST(InMeshRollout, FusedMatricesConstantsAndRecurrentLayersReachIt) {
  ExpectUpdateToReachRollout("phi3", {.dp = 2, .zero = 3}, {.tp = 2}, 4096);
  ExpectUpdateToReachRollout("olmo3", {.dp = 2, .pp = 2}, {.tp = 4}, 1 << 20);
  ExpectUpdateToReachRollout("glm4_moe", {.dp = 2, .ep = 2}, {.tp = 2}, 1 << 20);
  ExpectUpdateToReachRollout("qwen3_5", {.tp = 4}, {.dp = 2, .tp = 2, .zero = 3}, 1 << 20);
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
