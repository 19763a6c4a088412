#include "training/roles/sampler_gap.h"

#include <random>

#include "common/actor_names.h"
#include "common/status.h"
#include "tests/support/dice.h"
#include "tests/support/testing.h"

namespace rankherd {
namespace {

// Runs a step of 64 responses, and returns its culprits. Each response's gap is what `gap_of` gives
// for its two replicas, times a factor with a long tail.
std::string CulpritsOfStep(SamplerGap& gap, int samplers, int trainers, Dice& random,
                           const std::function<double(int sampler, int trainer)>& gap_of) {
  std::mt19937 engine(random.Roll(0, 1 << 30));
  std::lognormal_distribution<float> spread(0, 0.7);
  for (int key = 1; key <= 64; ++key) {
    const int sampler = key % samplers;
    const int trainer = key / 16 % trainers;
    gap.AddSampled(key, {sampler}, {-1});
    gap.AddTrained(key, {trainer},
                   std::array{-1 - spread(engine) * static_cast<float>(gap_of(sampler, trainer))});
  }
  const v1::Error error = ErrorIn(gap.EndStep()).value_or(v1::Error());
  return ListActors({error.culprits().begin(), error.culprits().end()});
}

TEST(SamplerGap, TheReplicaWhoseResponsesAreAllOffIsNamedWithItsRanks) {
  Dice random(1);
  SamplerGap gap({.dp = 4}, {.dp = 2, .tp = 2}, /*bf16=*/true);
  EXPECT_EQ(CulpritsOfStep(gap, 2, 4, random, [](int s, int) { return s == 1 ? 2 : 0.02; }),
            "rollout/2-3");
  EXPECT_EQ(CulpritsOfStep(gap, 2, 4, random, [](int, int t) { return t == 3 ? 2 : 0.02; }),
            "policy/3");
}

TEST(SamplerGap, OneSamplerAndOneTrainerAreBothNamedWhenTheirGapJumps) {
  Dice random(2);
  SamplerGap gap({}, {}, /*bf16=*/false);
  EXPECT_EQ(CulpritsOfStep(gap, 1, 1, random, [](int, int) { return 1e-6; }), "");
  EXPECT_EQ(CulpritsOfStep(gap, 1, 1, random, [](int, int) { return 0.1; }), "rollout/0, policy/0");
}

TEST(SamplerGap, RoundingNamesNobodyEvenIfItIsLargeOrDiffersAmongReplicas) {
  Dice random(3);
  SamplerGap gap({.dp = 4}, {.dp = 8}, /*bf16=*/true);
  for (int step = 0; step < 500; ++step) {
    const auto uneven = [](int s, int) { return s == 0 ? 0.1 : 0.001; };
    ASSERT_EQ(CulpritsOfStep(gap, 8, 4, random, uneven), "");
    ASSERT_EQ(CulpritsOfStep(gap, 8, 4, random, [](int, int) { return 0.5; }), "");
  }
}

TEST(SamplerGap, SamplesOfOtherWeightsOrAnotherTemperatureAreNotCompared) {
  SamplerGap gap({}, {}, /*bf16=*/false);
  for (const SamplerGap::Pass& trained : {SamplerGap::Pass{}, {.version = 1}, {.temperature = 2}}) {
    const bool is_alike = trained.version == 0 && trained.temperature == 1;
    for (int key = 1; key <= 8; ++key) {
      gap.AddSampled(key, {}, {-1});
      gap.AddTrained(key, trained, std::array{is_alike ? -1.0F : -5.0F});
    }
    EXPECT_OK(gap.EndStep());
  }
}

}  // namespace
}  // namespace rankherd
