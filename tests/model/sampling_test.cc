// Sampling, as each processor runs it, against a full sort in double precision.
#include "worker/ops/sampling.h"

#include "tests/model/ops_fixture.h"
#include "worker/ops/to_tensor.h"

namespace rankherd {
namespace {

at::Tensor Sampled(const at::Tensor& logits, const std::vector<DrawSettings>& settings) {
  return SampleTokens(logits.clone(), ToSettingsTensor(settings).to(logits.device())).cpu();
}

// Returns a row's probabilities, with 0 for the tokens that the filters drop.
at::Tensor KeptByFullSort(const at::Tensor& probs, const DrawSettings& settings) {
  at::Tensor descending = std::get<0>(probs.sort(0, /*descending=*/true));
  if (settings.top_k > 0) descending = descending.slice(0, 0, static_cast<int64_t>(settings.top_k));
  const at::Tensor mass = descending.cumsum(0);
  const at::Tensor least = descending[(mass < settings.top_p * mass[-1]).sum()];
  return probs * (probs >= at::maximum(least, settings.min_p * descending[0]));
}

TEST_P(Ops, EachRowIsSampledWithItsOwnSettingsAsAFullSortWould) {
  for (const int vocab : {3, 301, 5003}) {
    // The rows go from flat to sharp, and lie in a wider matrix, as they do if the vocabulary is
    // padded.
    const at::Tensor wide = (at::randn({24, vocab + 5}) * at::linspace(0.1, 8, 24).unsqueeze(1));
    const at::Tensor logits = wide.narrow(1, 0, vocab);
    std::vector<DrawSettings> settings(24);
    for (DrawSettings& own : settings) {
      own = {.temperature = dice_.Roll(1, 3) / 2.0,
             .top_k = std::array{0.0, 0.0, 2.0, 50.0}[dice_.Roll(0, 3)],
             .top_p = std::array{1.0, 0.9, 0.3}[dice_.Roll(0, 2)],
             .min_p = std::array{0.0, 0.0, 0.1}[dice_.Roll(0, 2)],
             .uniform = dice_.Roll(0, 999) / 1000.0};
    }
    const at::Tensor found =
        SampleTokens(wide.to(Options(), false, /*copy=*/true).narrow(1, 0, vocab),
                     ToSettingsTensor(settings).to(Options().device()))
            .cpu();
    for (int row = 0; row < 24; ++row) {
      const at::Tensor logprobs =
          (logits[row].to(at::kDouble) / settings[row].temperature).log_softmax(0);
      const at::Tensor mass = KeptByFullSort(logprobs.exp(), settings[row]).cumsum(0);
      const auto token = (mass <= settings[row].uniform * mass[-1]).sum().item<int64_t>();
      EXPECT_EQ(found[row][0].item<int64_t>(), token) << vocab << ", row " << row;
      EXPECT_NEAR(found[row][1].item<double>(), logprobs[token].item<double>(), 1e-5);
    }
  }
}

TEST_P(Ops, TokensAreDrawnInProportionAmongThoseThatTheFiltersKeep) {
  // Evenly spaced uniforms give each token exactly its share.
  const auto counts = [&](double top_k, double top_p, int draws, double min_p = 0) {
    std::vector<DrawSettings> settings(draws, {1, top_k, top_p, min_p});
    for (int i = 0; i < draws; ++i) settings[i].uniform = (i + 0.5) / draws;
    const at::Tensor logits = ToTensor(std::vector<float>{0.1, 0, 0.4, 0.2, 0.3}, Options())
                                  .log()
                                  .clamp_min(-1e30)
                                  .repeat({draws, 1});
    const at::Tensor found = Sampled(logits, settings).select(1, 0).to(at::kLong).bincount({}, 5);
    return std::vector(found.const_data_ptr<int64_t>(), found.const_data_ptr<int64_t>() + 5);
  };
  EXPECT_THAT(counts(0, 1, 100), ElementsAre(10, 0, 40, 20, 30));
  EXPECT_THAT(counts(99, 1, 100), ElementsAre(10, 0, 40, 20, 30));
  EXPECT_THAT(counts(2, 1, 70), ElementsAre(0, 0, 40, 0, 30));
  EXPECT_THAT(counts(0, 0.75, 90), ElementsAre(0, 0, 40, 20, 30));
  EXPECT_THAT(counts(0, 0.01, 10), ElementsAre(0, 0, 10, 0, 0));
  // Top-p counts shares of what top-k left: 0.7 of 0.9 is over 0.75.
  EXPECT_THAT(counts(3, 0.75, 70), ElementsAre(0, 0, 40, 0, 30));
  // Min-p keeps the tokens that are at least that share as likely as the likeliest.
  EXPECT_THAT(counts(0, 1, 90, 0.3), ElementsAre(0, 0, 40, 20, 30));
  EXPECT_THAT(counts(0, 1, 10, 1), ElementsAre(0, 0, 10, 0, 0));
}

TEST_P(Ops, TheEndsOfTheUnitIntervalDrawTokensThatTheFiltersKeep) {
  const at::Tensor logits = at::zeros({2, 2000}, Options());
  logits.slice(1, 700, 703).fill_(5);
  const at::Tensor found =
      Sampled(logits, {{.top_k = 3, .uniform = 0}, {.top_k = 3, .uniform = 1 - 0x1p-53}});
  EXPECT_EQ(found[0][0].item<int>(), 700);
  EXPECT_EQ(found[1][0].item<int>(), 702);
}

TEST_P(Ops, GreedyDecodingTakesTheFirstLargestLogitWhateverIsDrawn) {
  // In the second row, the two largest have the same probability in fp32.
  const at::Tensor logits = ToTensor(std::vector<float>{0, 3, 1, 3, 0, 1e-9, -1, -1}, Options())
                                .view({2, 4})
                                .repeat({8, 1});
  std::vector<DrawSettings> settings(16, {.top_k = 1});
  for (int i = 0; i < 16; ++i) settings[i].uniform = i / 16.0;
  const at::Tensor drawn = Sampled(logits, settings);
  EXPECT_TRUE(drawn.select(1, 0).eq(1).all().item<bool>()) << drawn;
  EXPECT_TRUE(
      drawn.select(1, 1).allclose(logits.cpu().to(at::kDouble).log_softmax(1).select(1, 1)));
}

TEST_P(Ops, ARowThatIsNotFiniteGivesATokenOfTheVocabularyAndNoLogProb) {
  const std::vector<DrawSettings> kinds = {{}, {.top_k = 1}, {.top_k = 5, .top_p = 0.5}};
  for (const float poison : {NAN, INFINITY}) {
    const at::Tensor logits = Random({3, 301}).to(at::kFloat);
    logits.select(1, 200).fill_(poison);
    const Inputs found = Sampled(logits, kinds).unbind(1);
    EXPECT_TRUE(found[0].eq(found[0].clamp(0, 300)).all().item<bool>());
    EXPECT_FALSE(found[1].isfinite().any().item<bool>());
  }
}

}  // namespace
}  // namespace rankherd
