// A setting does what it seems to, keeps its secrets, and outlasts a resume.

#include <cstdlib>

#include "common/os/memory_limit.h"
#include "common/variables.h"
#include "job/gangs.h"
#include "job/job_file.h"
#include "job/job_yaml.h"
#include "job/schema/free_form.h"
#include "tests/support/testing.h"

namespace rankherd {
namespace {

using testing::Not;

class JobSettings : public testing::Test {
 protected:
  // `extra` starts at line 4.
  absl::StatusOr<JobFile> Load(std::string_view extra,
                               const std::vector<std::string>& overrides = {},
                               const Overrides& earlier = {}) const {
    const std::string text = absl::StrCat(
        "model: org/name\ndata: {train: rows.jsonl}\nreward: [{python: 'r.py:f'}]\n", extra);
    return LoadJobFile(folder_.Write("mine.yaml", text), overrides,
                       CarriedOver(earlier, overrides));
  }

  TemporaryFolder folder_;
};

TEST_F(JobSettings, AJobFillsItsResourcesAndIdleSlotsAreNamed) {
  const std::string_view eight = "resources: {slots_per_node: 8}";
  EXPECT_EQ(TotalSlots(ValueOrThrow(Load(eight)).spec), 8);
  EXPECT_THAT(ValueOrThrow(Load(eight)).warnings, IsEmpty());
  EXPECT_THAT(ValueOrThrow(Load(eight, {"policy.parallel.dp=1"})).warnings,
              ElementsAre(HasSubstr("the job uses 1, so 7 would idle")));
  EXPECT_THAT(ValueOrThrow(Load(eight, {"policy.parallel.tp=3"})).warnings,
              ElementsAre(HasSubstr("2 would idle")));
}

TEST_F(JobSettings, OtherFrameworksNamesLeadToOurs) {
  for (const auto& [theirs, ours] : std::map<std::string, std::string>{
           {"optimizer.learning_rate", "optimizer.lr"},
           {"data.train_batch_size", "data.prompts_per_step"},
           {"data.max_response_length", "rollout.max_new_tokens"},
           {"actor_rollout_ref.rollout.n", "grpo.samples_per_prompt"},
           {"actor_rollout_ref.actor.optim.lr", "optimizer.lr"},
           {"trainer.save_freq", "checkpoint.every"},
           {"num_generations", "grpo.samples_per_prompt"},
           {"beta", "grpo.kl_coef"},
           {"grpo.num_prompts_per_step", "data.prompts_per_step"},
           {"rollout.tensor_parallel_size", "rollout.parallel.tp"},
           {"reference.param_offload", "reference.offload"},
           {"checkpoint.steps", "checkpoint.every"},
           {"policy.tp", "policy.parallel.tp"},
           {"reward.0.wieght", "reward.0.weight"},
           {"optimizer.epsilon", "optimizer.eps"},
           {"optimizer.beta", "optimizer.betas"},
           {"grpo.mask_truncated_completions", "grpo.mask_truncated"},
           {"dp", "policy.parallel.dp"},
           {"actor.micro_batch_tokens", "policy.micro_batch_tokens"},
           {"critic.offload", "policy.offload"},
           {"critic.optim.lr", "critic.lr"},
           {"ppo.epochs", "grpo.update_epochs"},
           {"ppo.lambda", "ppo.lam"},
           {"optimiser.lr", "optimizer"}}) {
    EXPECT_THAT(Load("", {theirs + "=1"}), FailsWith("did you mean '" + ours + "'?"));
  }
  for (const std::string key : {"optimizer.momentum", "optimizer.delta", "validation.max_tokens",
                                "log.every", "critic.name"})
    EXPECT_THAT(Load("", {key + "=1"}), FailsWith("the keys there are"));
}

TEST_F(JobSettings, WhatCannotTakeEffectIsSaid) {
  for (const auto& [setting, warning] : std::map<std::string, std::string>{
           {"grpo.mini_batch_prompts=8", "each step makes one update of 4 prompts"},
           {"optimizer.min_lr_ratio=0.1", "schedule is constant"},
           {"optimizer.warmup_steps=100", "does not reach optimizer.lr"},
           {"rollout.top_k=1", "every advantage is 0"},
           {"validation.samples=4", "the same response 4 times"},
           {"grpo.overlong_penalty=2", "without grpo.overlong_buffer"}}) {
    EXPECT_THAT(ValueOrThrow(Load("", {setting})).warnings, ElementsAre(HasSubstr(warning)));
  }
  EXPECT_THAT(Load("", {"optimizer.lr=1e39"}), FailsWith("must be at most"));
  EXPECT_THAT(Load("", {"optimizer.weight_decay=1e39"}), FailsWith("fits in fp32"));
  EXPECT_THAT(Load("grpo: {drop_equal_groups: true, samples_per_prompt: 1}"),
              FailsWith("would drop every group"));
}

TEST_F(JobSettings, ABlankThatYamlDoesNotTakeIsNamed) {
  EXPECT_THAT(Load("grpo:\n\tkl_coef: 0\n"), FailsWith("mine.yaml:5: this line has a tab"));
  for (const char* extra : {"grpo:\n\u00a0\u00a0kl_coef: 0\n", "seed: 1\nsteps:\u00a05\nname: x\n"})
    EXPECT_THAT(Load(extra), FailsWith("mine.yaml:5: this line has a no-break space"));
  for (const char* kwargs : {"{scale:\u00a02}", "{scale: 2\u00a0}"})
    EXPECT_THAT(Load("", {absl::StrCat("reward.0.kwargs=", kwargs)}), FailsWith("no-break space"));
  ASSERT_OK(Load("name: a\u00a0b\t# and\u00a0here\n"));
}

TEST_F(JobSettings, AMistypedModelFolderIsNotTakenForAHubName) {
  for (const char* name : {"models/chat", "Qwen/Qwen3-4B"}) {
    ThrowIfError(MakeFolders(folder_.path() / name));
    folder_.Write(std::string(name) + "/config.json", "{}");
  }
  const auto load = [&](const std::string& model) {
    return LoadJobFile(
        folder_.Write("a.yaml",
                      "{data: {train: a}, reward: {builtin: exact}, model: " + model + "}"),
        {});
  };
  EXPECT_THAT(load("models/caht"), FailsWith("no folder models/caht; did you mean models/chat?"));
  EXPECT_EQ(ValueOrThrow(load("Qwen/Qwen3-8B")).spec.model(), "Qwen/Qwen3-8B");
}

TEST_F(JobSettings, CheckpointsAreAtMostHalfAnHourApartUnlessTheyAreOff) {
  EXPECT_EQ(ValueOrThrow(Load("")).spec.checkpoint().interval().seconds(), 1800);
  EXPECT_FALSE(SavesCheckpoints(ValueOrThrow(Load("checkpoint: {every: 0}")).spec));
}

TEST_F(JobSettings, ASecretInAnyMapIsKeptOutOfAllThatIsStored) {
  const JobFile job =
      ValueOrThrow(Load("env: {OPENAI_APIKEY: hunter1}",
                        {"reward.0.kwargs={headers: {Authorization: hunter2}, answer_key: a}",
                         "env.PGPASSWORD=hunter3"}));
  EXPECT_EQ(job.secrets.size(), 3);
  std::string stored = job.yaml + job.spec.SerializeAsString();
  for (const stored::Override& entry : job.overrides) stored += entry.SerializeAsString();
  EXPECT_THAT(stored, Not(HasSubstr("hunter")));
  EXPECT_THAT(Load("", {}, job.overrides), FailsWith("PGPASSWORD is not set here"));
  for (const auto& [name, value] : job.secrets) setenv(name.c_str(), value.c_str(), 1);
  const JobFile again = ValueOrThrow(LoadJobFile(folder_.Write("again.yaml", job.yaml), {}));
  EXPECT_EQ(JsonWithSecrets(FreeFormJson(again.spec.reward(0), "kwargs")),
            R"({"headers":{"Authorization":"hunter2"},"answer_key":"a"})");
  for (const auto& [name, value] : job.secrets) unsetenv(name.c_str());
}

TEST_F(JobSettings, ANumberIsNoSecretAndAVariableMayStandWithinText) {
  setenv("JUDGE", "abc", 1);
  const JobFile job = ValueOrThrow(
      Load("env: {OTHER: 'x${env:JUDGE}'}",
           {"reward.0.kwargs={all_pass: 0, secret: 0.5, header: 'Bearer ${env:JUDGE}'}"}));
  EXPECT_EQ(JsonWithSecrets(FreeFormJson(job.spec.reward(0), "kwargs")),
            R"({"all_pass":0,"secret":0.5,"header":"Bearer abc"})");
  EXPECT_EQ(job.secrets, (std::map<std::string, std::string>{{"JUDGE", "abc"}, {"OTHER", "xabc"}}));
  unsetenv("JUDGE");
}

TEST_F(JobSettings, OverridesCarryOverApartFromLengthLayoutAndPlacement) {
  const JobFile first = ValueOrThrow(Load(
      "steps: 7", {"steps=3", "placement=separate", "policy={offload: true, parallel: {dp: 2}}",
                   "optimizer.lr=0.5", "grpo.kl_coef=0.25", "data.system_prompt=a: b # c",
                   "reward.0.kwargs={n: 2.0, s: '2'}"}));
  const JobFile second = ValueOrThrow(Load("steps: 7", {"grpo={clip_low: 0.1}"}, first.overrides));
  const v1::JobSpec third = ValueOrThrow(Load("steps: 7", {}, second.overrides)).spec;
  EXPECT_EQ(ToYaml(third), ToYaml(second.spec));
  EXPECT_EQ(third.steps(), 7);
  EXPECT_EQ(TotalSlots(third), 1);
  EXPECT_TRUE(third.policy().offload());
  EXPECT_EQ(third.optimizer().lr(), 0.5);
  EXPECT_EQ(third.grpo().kl_coef(), 0.001);
  EXPECT_EQ(third.data().system_prompt(), "a: b # c");
  EXPECT_EQ(FreeFormJson(third.reward(0), "kwargs"), R"({"n":2.0,"s":"2"})");
}

TEST_F(JobSettings, ASavedJobTakesAnotherLayout) {
  const JobFile job = ValueOrThrow(Load("policy: {parallel: {dp: 2}}"));
  EXPECT_EQ(ToYaml(ValueOrThrow(LoadJobFile(folder_.Write("a.yaml", job.yaml), {})).spec),
            ToYaml(job.spec));
  // The second is what a run folder of an earlier release has.
  for (const std::string& saved : {job.yaml, ToYaml(job.spec)}) {
    const v1::JobSpec spec =
        ValueOrThrow(LoadJobFile(folder_.Write("a.yaml", saved), {"policy.parallel.dp=3"})).spec;
    EXPECT_EQ(Mesh::Of(spec.reference().parallel()).dp, 3);
    EXPECT_EQ(RolloutMesh(spec).dp, 3);
  }
}

TEST(HostMemoryLimit, IsTheLowestOfAllTheGroupsAboveAProcess) {
  const TemporaryFolder root;
  for (const char* folder : {"pod/task", "memory/job"})
    ThrowIfError(MakeFolders(root.path() / folder));
  root.Write("pod/task/memory.max", "max\n");
  root.Write("pod/memory.max", "1000000\n");
  root.Write("memory/job/memory.limit_in_bytes", "2000000\n");
  EXPECT_EQ(HostMemoryLimit(root.Write("v2", "0::/pod/task\n"), root.path()), 1000000);
  EXPECT_EQ(HostMemoryLimit(root.Write("v1", "3:cpu:/x\n4:memory:/job\n"), root.path()), 2000000);
  EXPECT_GT(HostMemoryLimit(root.Write("none", "0::/\n"), root.path()), 2000000);
}

}  // namespace
}  // namespace rankherd
