// GAE against verl's, from tests/oracle/make_losses.py.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "common/json_file.h"
#include "recipes/ppo/gae.h"
#include "runtime/exception.h"
#include "tests/support/testing.h"

namespace rankherd {
namespace {

class Gae : public testing::Test {
 protected:
  std::vector<Sample> Samples() const {
    std::vector<Sample> samples(verl_["rewards"].size());
    for (size_t i = 0; i < samples.size(); ++i) {
      samples[i].reward = verl_["rewards"][i];
      verl_["old"][i].get_to(samples[i].old_logprobs);
      verl_["ref"][i].get_to(samples[i].ref_logprobs);
      verl_["values"][i].get_to(samples[i].values);
      samples[i].completion.tokens.resize(samples[i].values.size());
    }
    return samples;
  }

  const nlohmann::json verl_ = ValueOrThrow(ReadJsonObject(Fixture("losses.json")));
};

TEST_F(Gae, IsVerlsAndIgnoresSamplesWithoutALoss) {
  ASSERT_EQ(verl_["gae"].size(), 3);
  for (const nlohmann::json& expected : verl_["gae"]) {
    std::vector<Sample> samples = Samples();
    samples.push_back(samples[1]);
    samples.back().reward = NAN;
    samples.push_back(samples[1]);
    samples.back().masked = true;
    AddGae(samples, {expected["gamma"], expected["lam"], expected["kl_coef"]});
    const auto near = [](const nlohmann::json& values) {
      return testing::Pointwise(testing::FloatNear(1e-5), values.get<std::vector<float>>());
    };
    for (size_t i = 0; i + 2 < samples.size(); ++i) {
      EXPECT_THAT(samples[i].token_advantages, near(expected["advantages"][i]));
      EXPECT_THAT(samples[i].returns, near(expected["returns"][i]));
    }
    EXPECT_THAT(samples.back().token_advantages, testing::Each(0));
  }
}

TEST_F(Gae, ALoneTokenHasAReturnAndNoAdvantage) {
  std::vector<Sample> samples = {Samples()[2]};
  samples[0].reward = 3;
  AddGae(samples, {});
  EXPECT_THAT(samples[0].token_advantages, testing::ElementsAre(0));
  EXPECT_THAT(samples[0].returns, testing::ElementsAre(testing::FloatEq(3)));
}

}  // namespace
}  // namespace rankherd
