// Each advantage, loss and schedule against tests/oracle/make_losses.py.
#include "batch/batch_plan.h"
#include "common/json_file.h"
#include "job/lr_schedule.h"
#include "recipes/grpo/advantage.h"
#include "recipes/rl/aggregation.h"
#include "recipes/rl/length_penalty.h"
#include "tests/model/fixtures.h"
#include "worker/trained/loss.h"

namespace rankherd {
namespace {

constexpr double kVerlTolerance = 1e-5;

class Variants : public testing::Test {
 protected:
  using Table = std::vector<std::vector<float>>;

  // Each response has a prompt of its own, so that any may go to any rank.
  std::vector<SampleView> Views(const nlohmann::json& settings) const {
    UpdateSize size = {.responses = static_cast<double>(now_.size()), .horizon = verl_["horizon"]};
    size.tokens = Tokens();
    Aggregation& weight_of = Choose(Aggregations(), settings["loss"].get<std::string>());
    std::vector<SampleView> views;
    for (size_t i = 0; i < now_.size(); ++i) {
      views.push_back(
          {.prompt = std::span(tokens_).subspan(i, 1),
           .response = std::span(tokens_).first(now_[i].size()),
           .weight = static_cast<float>(weight_of(static_cast<double>(now_[i].size()), size)),
           .advantage = verl_["advantages"]["grpo"][i],
           .old_logprobs = old_[i],
           .ref_logprobs = ref_[i]});
      if (settings.contains("importance_cap")) views.back().rollout_logprobs = rollout_[i];
    }
    return views;
  }

  int Tokens() const {
    size_t count = 0;
    for (const std::vector<float>& response : now_) count += response.size();
    return static_cast<int>(count);
  }

  wire::BackwardRequest Request(const nlohmann::json& settings) const {
    wire::BackwardRequest request;
    request.set_objective(settings["objective"].get<std::string>());
    for (const char* name : {"clip_low", "clip_high", "dual_clip"})
      (*request.mutable_settings())[name] = settings[name];
    request.set_kl_coef(settings["kl_coef"]);
    request.set_entropy_coef(settings["entropy_coef"]);
    request.set_importance_cap(settings.value("importance_cap", 0.0));
    request.set_live_targets(Tokens());
    return request;
  }

  static at::Tensor Gathered(const Table& table, const RankPlan& plan) {
    std::vector<float> values;
    values.reserve(plan.targets.size());
    for (const auto& [sequence, token] : plan.targets) values.push_back(table[sequence][token]);
    return at::tensor(values);
  }

  const nlohmann::json verl_ = ValueOrThrow(ReadJsonObject(Fixture("losses.json")));
  const Table now_ = verl_["now"];
  const Table old_ = verl_["old"];
  const Table ref_ = verl_["ref"];
  const Table rollout_ = verl_["rollout"];
  const Table entropy_ = verl_["entropy"];
  const std::vector<int32_t> tokens_ = std::vector<int32_t>(64, 1);
};

TEST_F(Variants, AdvantagesAreVerls) {
  const std::vector<double> rewards = verl_["rewards"];
  const size_t group = verl_["group"];
  for (const auto& [name, function] : Estimators()) {
    const std::vector<double> expected = verl_["advantages"].at(name);
    for (size_t first = 0; first < rewards.size(); first += group) {
      EXPECT_THAT(GroupAdvantages(std::span(rewards).subspan(first, group), name),
                  testing::Pointwise(testing::DoubleNear(kVerlTolerance),
                                     std::vector(&expected[first], &expected[first] + group)))
          << name;
    }
  }
}

TEST_F(Variants, TheValueLossAndItsGradientAreVerlsWhenSummedOverRanks) {
  ASSERT_EQ(verl_["value_losses"].size(), 2);
  for (const nlohmann::json& expected : verl_["value_losses"]) {
    std::vector<Sequence> sequences = ToSequences(Views(expected));
    for (size_t i = 0; i < sequences.size(); ++i) {
      verl_["values"][i].get_to(sequences[i].old_values);
      verl_["returns"][i].get_to(sequences[i].returns);
    }
    wire::BackwardRequest request;
    (*request.mutable_settings())["value_clip"] = expected["value_clip"];
    request.set_live_targets(Tokens());
    std::map<std::string, double> sums;
    for (const RankPlan& plan : PlanBatches(sequences, 3, 4096)) {
      const at::Tensor values = Gathered(verl_["new_values"], plan).requires_grad_();
      const LossTerms terms = ValueLoss(values, plan.micro_batches.at(0), request);
      terms.total.backward();
      EXPECT_LT((values.grad() - Gathered(expected["gradient"], plan)).abs().max().item<double>(),
                kVerlTolerance);
      for (const auto& [name, value] : terms.metrics) sums[name] += value.item<double>();
    }
    EXPECT_GT(sums["vf_clipfrac"], 0);
    for (const char* name : {"vf_loss", "vf_clipfrac"})
      EXPECT_NEAR(sums[name], expected[name], kVerlTolerance) << name;
  }
}

TEST_F(Variants, LossesAndTheirGradientsAreVerlsWhenSummedOverRanks) {
  ASSERT_EQ(verl_["losses"].size(), 10);
  for (const nlohmann::json& expected : verl_["losses"]) {
    SCOPED_TRACE(expected["settings"].dump());
    std::map<std::string, double> sums;
    for (const RankPlan& plan : PlanBatches(ToSequences(Views(expected["settings"])), 3, 4096)) {
      const at::Tensor logprobs = Gathered(now_, plan).requires_grad_();
      const at::Tensor entropy = Gathered(entropy_, plan).requires_grad_();
      const LossTerms terms =
          PolicyLoss(logprobs, entropy, plan.micro_batches.at(0), Request(expected["settings"]));
      (terms.total + 0 * entropy.sum()).backward();
      for (const auto& [name, input] :
           {std::pair("gradient", logprobs), {"entropy_gradient", entropy}}) {
        EXPECT_LT((input.grad() - Gathered(expected[name], plan)).abs().max().item<double>(),
                  kVerlTolerance)
            << name;
      }
      sums["total"] += terms.total.item<double>();
      for (const char* name : {"pg_loss", "kl_loss", "pg_clipfrac", "ppo_kl"})
        sums[name] += terms.metrics.at(name).item<double>();
    }
    EXPECT_GT(sums["pg_clipfrac"], 0);
    for (const auto& [name, sum] : sums) EXPECT_NEAR(sum, expected[name], kVerlTolerance) << name;
  }
}

TEST_F(Variants, SchedulesAreThoseOfVerlAndTransformers) {
  for (const nlohmann::json& expected : verl_["schedules"]) {
    v1::JobSpec::Optimizer settings;
    settings.set_lr(1);
    settings.set_warmup_steps(3);
    settings.set_schedule(expected["schedule"].get<std::string>());
    settings.set_min_lr_ratio(expected["min_lr_ratio"]);
    for (int step = 1; step <= 12; ++step) {
      EXPECT_NEAR(LearningRate(settings, step, 12), expected["rates"][step - 1], kVerlTolerance)
          << settings.schedule() << " at " << step;
    }
  }
}

TEST_F(Variants, TheLengthPenaltyIsTrls) {
  v1::JobSpec job;
  job.mutable_rollout()->set_max_new_tokens(verl_["horizon"]);
  job.mutable_grpo()->set_overlong_buffer(4);
  job.mutable_grpo()->set_overlong_penalty(1);
  for (int length = 1; length <= job.rollout().max_new_tokens(); ++length)
    EXPECT_NEAR(LengthPenalty(length, job), verl_["penalties"][length - 1], kVerlTolerance);
}

}  // namespace
}  // namespace rankherd
