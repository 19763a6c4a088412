// conversation-driver: holds conversations of eight turns with the rollout, and imitates its own
// replies. It uses only the public API, and test_conversations.py checks what it reports.
#include "rankherd/ready_queue.h"
#include "rankherd/training.h"

namespace rankherd {
namespace {

constexpr int kTurns = 8;

struct Conversation {
  Prompt history;
  std::vector<Turn> turns = {};
  std::optional<Future<std::vector<Completion>>> reply = {};
};

// The conversations advance independently, so their requests join and leave the batch at any time.
absl::Status Converse(Rollout& rollout, std::vector<Conversation>& all) {
  ReadyQueue ready;
  const auto ask = [&](int64_t index) {
    Sampling sampling = rollout.job_sampling();
    sampling.samples_per_prompt = 1;
    sampling.round = all[index].turns.size();
    sampling.conversation = index + 1;
    ready.Watch(all[index].reply.emplace(rollout.Submit(all[index].history, sampling)), index);
  };
  for (int64_t index = 0; index < std::ssize(all); ++index) ask(index);
  for (std::vector<int64_t> tags; !(tags = ready.Take()).empty();) {
    for (const int64_t index : tags) {
      auto& [history, turns, reply] = all[index];
      if (!reply) return absl::InternalError("a conversation is ready without a request");
      RH_ASSIGN(const std::vector<Completion> sampled, reply->Get());
      turns.push_back({{history.tokens}, sampled.front()});
      std::ranges::copy(sampled.front().tokens, std::back_inserter(history.tokens));
      history.tokens.insert(history.tokens.end(), 3, 40 + static_cast<int32_t>(turns.size()));
      if (turns.size() < kTurns) ask(index);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<StepResult> RunStep(Training& training) {
  Rollout& rollout = training.rollout();
  RH_TRY(rollout.Sync());
  RH_ASSIGN(const std::vector<Prompt> prompts, training.data().Draw(4));
  const auto refused = rollout.Submit(prompts[0], {.max_new_tokens = 2'000'000'000});
  // Unless this request is cancelled, the policy waits for it for longer than the test does.
  const auto endless = rollout.Submit(prompts[0], {.max_new_tokens = 500'000, .ignore_eos = true});
  std::vector<Conversation> all(prompts.size());
  std::ranges::transform(prompts, all.begin(), [](const Prompt& p) { return Conversation{p}; });
  RH_TRY(Converse(rollout, all));
  endless.Cancel();

  StepResult result;
  double targets = 0;
  for (const Conversation& conversation : all) {
    std::vector<Sequence> merged = MergeTurns(conversation.turns);
    Sequence& sequence = merged.front();
    const std::vector<float> sampled = std::exchange(sequence.rollout_logprobs, {});
    sequence.weights.assign(sequence.tokens.size(), -1);
    RH_ASSIGN(const BackwardResult backward,
              training.policy().Accumulate(merged, {.objective = "linear"}).Get());
    int64_t computed = 0;
    for (const auto& [prompt, reply] : conversation.turns) {
      computed += std::ssize(prompt.tokens) - reply.cached_tokens + std::ssize(reply.tokens) - 1;
      targets += static_cast<double>(reply.tokens.size());
    }
    result.samples.push_back({{"prefix", sequence.prefix->tokens},
                              {"tokens", sequence.tokens},
                              {"mask", sequence.mask},
                              {"computed", computed},
                              {"rollout_logprobs", sampled},
                              {"logprobs", backward.logprobs.front()}});
  }
  RH_TRY(training.policy().Update({}, 1 / targets));

  nlohmann::json& state = training.state();
  state["conversations"] = (state.is_null() ? 0 : state.value("conversations", 0)) + all.size();
  result.metrics = {{"conversations", state["conversations"]}};
  training.job().Say(refused.Get().status().ToString());
  training.job().Say(endless.Get().status().ToString());
  return result;
}

absl::Status Drive(Job& job) {
  RH_ASSIGN(const std::unique_ptr<Training> training, Training::Start(job));
  return training->Run({.step = [&](int /*step*/) { return RunStep(*training); }});
}

}  // namespace
}  // namespace rankherd

int main() { return rankherd::RunDriver(rankherd::Drive); }
