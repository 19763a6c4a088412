#include "job/job_file.h"

#include "absl/strings/str_split.h"
#include "common/text.h"
#include "google/protobuf/util/message_differencer.h"
#include "job/gangs.h"
#include "job/job_yaml.h"
#include "job/schema/free_form.h"
#include "tests/support/testing.h"

namespace rankherd {
namespace {

constexpr std::string_view kSmallestJob =
    "model: org/name\ndata: {train: rows.jsonl}\nreward: [{builtin: exact}]\n";

class JobFiles : public testing::Test {
 protected:
  // `extra` starts at line 4.
  absl::StatusOr<JobFile> Load(std::string_view extra,
                               const std::vector<std::string>& overrides = {}) const {
    return LoadJobFile(folder_.Write("mine.yaml", absl::StrCat(kSmallestJob, extra)), overrides);
  }

  TemporaryFolder folder_;
};

TEST_F(JobFiles, RanksStayTogetherAsTheJobAsksAndInTensorParallelGroups) {
  v1::JobSpec spec = ValueOrThrow(Load("placement: separate\nscheduling: {ranks_together: 2}",
                                       {"policy.parallel.dp=4"}))
                         .spec;
  const auto runs = [&] {
    std::vector<std::pair<int, int>> sizes;
    for (const GangPlan& gang : PlanGangs(spec)) sizes.emplace_back(gang.size, gang.together);
    return sizes;
  };
  using Run = std::pair<int, int>;
  EXPECT_THAT(runs(), ElementsAre(Run(4, 2), Run(4, 2), Run(1, 1)));
  spec.mutable_policy()->mutable_parallel()->set_tp(8);
  EXPECT_EQ(runs().front(), Run(32, 8));
  EXPECT_THAT(Load("scheduling: {ranks_together: 2}", {"policy.parallel.dp=3"}),
              FailsWith("must divide the 3 ranks of policy"));
  EXPECT_THAT(Load("scheduling: {labels: {gpu: [a, b]}}"), FailsWith("scheduling.labels.gpu"));
}

TEST_F(JobFiles, DefaultsAreFilledIn) {
  const v1::JobSpec spec = ValueOrThrow(Load("")).spec;
  EXPECT_EQ(spec.name(), "mine");
  EXPECT_EQ(spec.model(), "org/name");
  EXPECT_EQ(spec.steps(), 100);
  EXPECT_EQ(spec.optimizer().lr(), 1e-6);
  EXPECT_EQ(spec.reward(0).timeout().seconds(), 30);
  EXPECT_TRUE(spec.rollout().cuda_graphs());
  EXPECT_TRUE(spec.data().shuffle());
}

TEST_F(JobFiles, APathIsRelativeToWhereItWasWritten) {
  EXPECT_EQ(ValueOrThrow(Load("")).spec.data().train(), folder_.path() / "rows.jsonl");
  const v1::JobSpec spec =
      ValueOrThrow(Load("", {"data.train=a b #1.jsonl", "reward=[{python: 'r.py:f'}]"})).spec;
  EXPECT_EQ(spec.data().train(), fs::current_path() / "a b #1.jsonl");
  EXPECT_EQ(spec.reward(0).python(), fs::current_path() / "r.py:f");
}

TEST_F(JobFiles, OverridesReachIntoListsAndUnsetKeys) {
  const v1::JobSpec spec =
      ValueOrThrow(Load("steps: 5\n", {"reward.0.weight=2", "steps=null", "epochs=1e1"})).spec;
  EXPECT_EQ(spec.reward(0).weight(), 2);
  EXPECT_FALSE(spec.has_steps());
  EXPECT_EQ(spec.epochs(), 10);
}

TEST_F(JobFiles, AMistakeIsNamedWithItsPlace) {
  const std::vector<std::pair<std::string, std::string>> mistakes = {
      {"grpo:\n  kl_coeff: 1\n",
       "mine.yaml:5: unknown key 'grpo.kl_coeff'; did you mean 'grpo.kl_coef'?"},
      {"lr: 1\n", "did you mean 'optimizer.lr'?"},
      {"steps: many\n", "mine.yaml:4: steps must be a whole number, not 'many'"},
      {"steps: 0\n", "steps must be at least 1"},
      {"steps: 3e9\n", "steps must be at most 2147483647"},
      {"rollout: {temperature: 0}\n", "must be above 0"},
      {"optimizer: {lr: .nan}\n", "must be a number"},
      {"precision: fp16\n", "auto or fp32 or bf16, not 'fp16'"},
      {"log: true\n", "log must be a map of keys"},
      {"model: again\n", "mine.yaml:4: 'model' is already set at"},
      {"steps: 1\nepochs: 1\n", "mine.yaml:5: epochs and steps are both set"},
      {"seed: [1\n", "not valid YAML"},
      {"---\nsteps: 3\n", "more text follows"},
      {"name: caf\xe9\n", "mine.yaml:4: this is not UTF-8"},
      {"policy:\n  parallel: {dp: 6, pp: 4, ep: 4}\n",
       "mine.yaml:5: policy.parallel.ep is 4, and must divide dp x cp x tp = 6; try "
       "policy.parallel.ep=3"},
      {"rollout:\n  parallel: {ep: 4}\n",
       "mine.yaml:5: the rollout has no ep; rollout.parallel.tp"},
      {"policy:\n  parallel: {pp: 2, stage_layers: [4]}\n", "has 1 count, and pp is 2"},
      {"policy:\n  parallel: {pp: 2, stage_layers: 4}\n", "must be a list of whole numbers"},
      {"policy:\n  parallel: {pp: 3, stage_layers: [1, 0, 1]}\n", "0 only for the first"},
      {"policy: {parallel: {dp: 6}}\nrollout: {parallel: {tp: 4}}\n",
       "6 workers; make that a divisor, such as 2,"},
      {"policy: {parallel: {dp: 4}}\nreference: {parallel: {dp: 4, cp: 2}}\n", "make it 2,"},
      {"policy: {parallel: {dp: 16384, tp: 1024, cp: 1024}}\n", "and the most is 16384"},
      {"resources: {nodes: 4, slots_per_node: 2}\npolicy: {parallel: {dp: auto, tp: 4}}\n",
       "try policy.parallel.tp=2"},
      {"rollout: {parallel: {dp: 2}}\n", "placement: separate"},
      {"policy: {parallel: {dp: auto}}\n", "needs `resources`"},
      {"env: {RANKHERD_TEST_UNSET: null}\n", "is not set here"},
  };
  for (const auto& [extra, message] : mistakes) {
    EXPECT_THAT(Load(extra), FailsWith(message));
    EXPECT_TRUE(absl::IsInvalidArgument(Load(extra).status())) << extra;
  }
  EXPECT_THAT(Load("", {"seed"}), FailsWith("override 'seed': write it as key.path=value"));
  EXPECT_THAT(Load("", {"optimizer.lr="}), FailsWith("write it as key.path=value"));
  EXPECT_THAT(Load("", {"reward=[{builtin: exact}],[{builtin: gsm8k}]"}),
              FailsWith("more text follows"));
  EXPECT_THAT(Load("", {"model=null"}), FailsWith("'model' is required"));
  EXPECT_THAT(Load("", {"reward.1.weight=1"}), FailsWith("a list of 1"));
  EXPECT_THAT(Load("", {"reward.0.builtin=regex"}), FailsWith("reward.0.pattern"));
  EXPECT_THAT(Load("", {"reward.0.builtin=regex", "reward.0.pattern=("}),
              FailsWith("not an RE2 expression"));
}

TEST_F(JobFiles, AJobWithItsOwnDriverNeedsNoModelAndLoadsAgainAsWritten) {
  const auto load = [&](const std::string& text) {
    return LoadJobFile(folder_.Write("own.yaml", text), {});
  };
  const std::string driver = "driver: bin/mine\n";
  const v1::JobSpec spec =
      ValueOrThrow(load(driver + "workers: [{name: a, slots: 4}, {name: b}]\narguments: {n: [1]}"))
          .spec;
  EXPECT_EQ(spec.driver(), folder_.path() / "bin/mine");
  EXPECT_EQ(TotalSlots(spec), 5);
  EXPECT_EQ(ToYaml(ValueOrThrow(load(ToYaml(spec))).spec), ToYaml(spec));

  EXPECT_THAT(load(driver + "workers: [{name: a}, {name: a}]"),
              FailsWith("which another gang has"));
  EXPECT_THAT(load(driver + "workers: {name: a/b}"), FailsWith("own.yaml:2: workers.0.name must"));
  EXPECT_THAT(load(driver + "workers: {name: a, slots: 3, ranks_together: 2}"),
              FailsWith("must divide"));
  EXPECT_THAT(load(driver + "model: org/name"), FailsWith("model needs data.train"));
  EXPECT_THAT(load(driver + "reward: {builtin: exact}"), FailsWith("reward needs a `model`"));
  EXPECT_THAT(Load("workers: {name: a}"), FailsWith("needs a `driver` of your own"));
  EXPECT_THAT(Load(driver + "workers: {name: policy}"), FailsWith("which another gang has"));
}

TEST_F(JobFiles, BombsAreRefused) {
  std::string aliases = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n";
  for (int i = 1; i < 20; ++i) {
    absl::StrAppend(&aliases, "a", i, ": &a", i, " [*a", i - 1, ", *a", i - 1, ", *a", i - 1,
                    "]\n");
  }
  EXPECT_THAT(Load(aliases), FailsWith("with aliases expanded"));
  EXPECT_THAT(Load("env: &a [*a]\n"), FailsWith("nested more than 32"));
  EXPECT_THAT(Load("env: " + std::string(100000, '[')), FailsWith("nested more than 32"));
  EXPECT_THAT(Load(std::string(2 << 20, '#')), FailsWith("larger than the limit"));
}

TEST_F(JobFiles, AByteOrderMarkAndWindowsLineEndsChangeNothing) {
  const std::string windows =
      "\xef\xbb\xbfmodel: org/name\r\ndata:\r\n  train: rows.jsonl\r\nreward:\r\n  - builtin: "
      "exact\r\n";
  const v1::JobSpec spec = ValueOrThrow(LoadJobFile(folder_.Write("mine.yaml", windows), {})).spec;
  EXPECT_EQ(ToYaml(spec), ToYaml(ValueOrThrow(Load("")).spec));
}

TEST_F(JobFiles, WhatIsWrittenLoadsAsTheSameJob) {
  const v1::JobSpec spec =
      ValueOrThrow(Load("name: \"null\"\nenv: {A: 1.10, B: 'x: \"y\"'}\noptimizer: {lr: 3.3e-7}\n",
                        {"data.chat_template_kwargs={think: false, n: 2, x: 2.0, y: 1e30, word: "
                         "'true', list: [a]}",
                         "reward.0.timeout=90"}))
          .spec;
  EXPECT_EQ(spec.env().fields().at("A").string_value(), "1.10");
  const JobFile again = ValueOrThrow(LoadJobFile(folder_.Write("again.yaml", ToYaml(spec)), {}));
  EXPECT_TRUE(google::protobuf::util::MessageDifferencer::Equals(again.spec, spec))
      << ToJson(again.spec);
}

TEST_F(JobFiles, AFreeFormMapKeepsItsOrderAndItsNumbers) {
  v1::JobSpec spec = ValueOrThrow(Load("", {"data.chat_template_kwargs={z: 2.0, id: _1, h: 0x10}",
                                            "data.chat_template_kwargs.a=9007199254740993"}))
                         .spec;
  EXPECT_EQ(FreeFormJson(spec.data(), "chat_template_kwargs"),
            R"({"z":2.0,"id":"_1","h":16,"a":9007199254740993})");
  EXPECT_EQ(FreeFormJson(spec, "arguments"), "{}");

  // A job in controller database 1 has only the Struct.
  (*spec.mutable_arguments()->mutable_fields())["n"].set_number_value(2);
  EXPECT_EQ(FreeFormJson(spec, "arguments"), R"({"n":2})");
}

TEST_F(JobFiles, SecretsReachTheJobAndStayOutOfItsSpec) {
  setenv("RANKHERD_TEST_FORWARDED", "hunter1", 1);
  const JobFile job =
      ValueOrThrow(Load("env: {RANKHERD_TEST_FORWARDED: null, HF_TOKEN: hunter2}\n"));
  EXPECT_EQ(job.secrets.at("RANKHERD_TEST_FORWARDED"), "hunter1");
  EXPECT_EQ(job.secrets.at("HF_TOKEN"), "hunter2");
  EXPECT_THAT(ToYaml(job.spec), testing::Not(HasSubstr("hunter")));
}

TEST_F(JobFiles, AKeyWithNoEffectDrawsAWarning) {
  EXPECT_THAT(ValueOrThrow(Load("policy: {parallel: {sp: true, tp: 2}}")).warnings, IsEmpty());
  EXPECT_THAT(ValueOrThrow(Load("policy: {parallel: {sp: true}}")).warnings,
              ElementsAre(HasSubstr("sp has no effect")));
}

TEST_F(JobFiles, RolesGetSlotsByPlacement) {
  const auto slots = [&](const std::vector<std::string>& overrides) {
    return TotalSlots(
        ValueOrThrow(Load("resources: {nodes: 2, slots_per_node: 4}\n", overrides)).spec);
  };
  EXPECT_EQ(slots({"policy.parallel.dp=3"}), 3);
  EXPECT_EQ(slots({"policy.parallel.dp=3", "placement=separate"}), 3 + 3 + 1);
  EXPECT_EQ(slots({"policy.parallel.dp=3", "placement=separate", "grpo.kl_coef=0"}), 3 + 1);
  EXPECT_EQ(slots({"policy.parallel.dp=auto"}), 8);
  EXPECT_EQ(slots({"policy.parallel.dp=auto", "placement=separate", "rollout.parallel.dp=2"}), 8);
  EXPECT_EQ(slots({"policy.parallel={dp: auto, tp: 3}"}), 6);
  EXPECT_EQ(
      slots({"policy.parallel={tp: 2, cp: 2}", "placement=separate", "rollout.parallel.tp=2"}),
      4 + 4 + 2);
}

TEST_F(JobFiles, ColocatedRolesFillThePolicysRanks) {
  const v1::JobSpec spec = ValueOrThrow(Load("policy: {parallel: {dp: 2, tp: 4, zero: 3}}",
                                             {"reference.parallel.cp=2", "rollout.parallel.tp=8"}))
                               .spec;
  EXPECT_EQ(Describe(Mesh::Of(spec.reference().parallel())), "dp 4 x cp 2");
  EXPECT_EQ(Describe(RolloutMesh(spec)), "dp 1 x tp 8");
}

TEST_F(JobFiles, OtherModelsTakeThePolicysTokenBudgetOnlyIfItHasOne) {
  const auto budgets = [&](const std::vector<std::string>& overrides) {
    const v1::JobSpec spec = ValueOrThrow(Load("", overrides)).spec;
    return std::pair(spec.policy().micro_batch_tokens(), spec.reference().micro_batch_tokens());
  };
  EXPECT_EQ(budgets({"policy.micro_batch_tokens=auto"}), std::pair(0, 0));
  EXPECT_EQ(budgets({"policy.micro_batch_tokens=70"}), std::pair(70, 70));
  EXPECT_EQ(budgets({"reference.micro_batch_tokens=9"}), std::pair(0, 9));
}

// Any byte, a mark of YAML's, or a piece from elsewhere in the text, put in or in place of some.
void Damage(std::string& text, Dice& dice) {
  const std::vector<std::string> marks = absl::StrSplit(
      "[ ] { } : , - &a *a <<: ! !!binary | > ' \" # % ? \n \t --- 0 1e999 -1 .nan ~ null \\u0000 "
      "*",
      ' ');
  const auto place = [&] { return dice.Roll(0, static_cast<int>(text.size())); };
  const std::array pieces = {std::string(1, static_cast<char>(dice.Roll(0, 255))),
                             marks[dice.Roll(0, static_cast<int>(marks.size()) - 1)],
                             text.substr(place(), dice.Roll(0, 80))};
  const int at = place();
  const int replaced = dice.Roll(0, 3);
  text.replace(at, replaced, pieces[dice.Roll(0, 2)]);
}

// RANKHERD_FUZZ_CASES makes a longer run of it.
TEST_F(JobFiles, AnyDamageGivesAnErrorOrAJobThatCanBeWrittenAndReadAgain) {
  const std::string whole = ToYaml(
      ValueOrThrow(Load("env: {A: b}\nlog: {wandb: {tags: [a, 1]}}", {"data.validation=[a, b]"}))
          .spec);
  const char* wanted = std::getenv("RANKHERD_FUZZ_CASES");
  for (int seed = 0; seed < (wanted != nullptr ? std::stoi(wanted) : 300); ++seed) {
    Dice dice(seed);
    std::string text = seed % 2 == 0 ? whole : std::string(kSmallestJob);
    for (int i = dice.Roll(1, 4); i > 0; --i) Damage(text, dice);
    const absl::StatusOr<JobFile> job = LoadJobFile(folder_.Write("damaged.yaml", text), {});
    const absl::Status status =
        job.ok() ? LoadJobFile(folder_.Write("again.yaml", ToYaml(job->spec)), {}).status()
                 : job.status();
    ASSERT_TRUE(job.ok() ? status.ok() : absl::IsInvalidArgument(status)) << seed << status << text;
  }
}

}  // namespace
}  // namespace rankherd
