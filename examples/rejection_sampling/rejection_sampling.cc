// Rejection-sampling fine-tuning: draws candidates for each prompt, keeps the best that are good
// enough, and trains on those as on demonstrations.
//
// Layouts, checkpoints, --resume, recovery and the dashboard all come from Training.
#include <algorithm>
#include <numeric>

#include "rankherd/training.h"

using namespace rankherd;  // NOLINT(google-build-using-namespace)

namespace {

struct Settings {
  // For each prompt.
  int candidates = 8;
  int keep = 1;
  double min_reward = 1;
};

absl::StatusOr<Settings> ReadSettings(const nlohmann::json& arguments) {
  Settings settings;
  for (const auto& [key, value] : arguments.items()) {
    if (!value.is_number()) return Invalid("arguments.", key, " must be a number");
    if (key == "candidates") {
      settings.candidates = value;
    } else if (key == "keep") {
      settings.keep = value;
    } else if (key == "min_reward") {
      settings.min_reward = value;
    } else {
      return Invalid("arguments has candidates, keep and min_reward, and no ", key);
    }
  }
  if (settings.keep >= 1 && settings.keep <= settings.candidates) return settings;
  return Invalid("arguments.keep must be from 1 to arguments.candidates");
}

// Completions and their scores, prompt after prompt.
struct Candidates {
  double MeanReward() const {
    double sum = 0;
    double scored = 0;
    for (const Score& score : scores) {
      sum += score.scored() ? score.total : 0;
      scored += score.scored() ? 1 : 0;
    }
    return sum / scored;
  }

  std::vector<Completion> completions;
  std::vector<Score> scores;
};

absl::StatusOr<Candidates> Propose(Training& training, const std::vector<Prompt>& prompts,
                                   const Sampling& sampling) {
  Candidates candidates;
  RH_TRY(training.EnterPhase("sync"));
  RH_TRY(training.rollout().Sync());
  RH_TRY(training.EnterPhase("generate"));
  RH_ASSIGN(candidates.completions, training.rollout().Generate(prompts, sampling).Get());
  RH_TRY(training.EnterPhase("score"));
  RH_ASSIGN(candidates.scores, training.rewards().Score(prompts, candidates.completions).Get());
  return candidates;
}

// The indices of those that are kept.
std::vector<int> Select(const std::vector<Score>& scores, const Settings& settings) {
  std::vector<int> kept;
  for (int first = 0; first < std::ssize(scores); first += settings.candidates) {
    std::vector<int> group(settings.candidates);
    std::iota(group.begin(), group.end(), first);
    std::erase_if(group, [&](int i) { return !(scores[i].total >= settings.min_reward); });
    std::ranges::stable_sort(group, std::greater(), [&](int i) { return scores[i].total; });
    group.resize(std::min<size_t>(group.size(), settings.keep));
    kept.insert(kept.end(), group.begin(), group.end());
  }
  return kept;
}

// One update toward these samples. Returns their cross-entropy before it, for each token.
absl::StatusOr<double> Imitate(Policy& policy, std::vector<SampleView> samples) {
  size_t tokens = 0;
  for (const SampleView& sample : samples) tokens += sample.response.size();
  for (SampleView& sample : samples) {
    sample.weight = 1.0F / static_cast<float>(tokens);
    sample.advantage = 1;
  }
  RH_ASSIGN(const BackwardResult backward, policy.Backward(samples, Loss()).Get());
  RH_TRY(policy.Update());
  double sum = 0;
  for (const std::vector<float>& logprobs : backward.logprobs)
    sum = std::accumulate(logprobs.begin(), logprobs.end(), sum);
  return -sum / static_cast<double>(tokens);
}

absl::StatusOr<StepResult> RunStep(Training& training, const Settings& settings) {
  RH_ASSIGN(const std::vector<Prompt> prompts,
            training.data().Draw(training.spec().data().prompts_per_step()));
  Sampling sampling = training.rollout().job_sampling();
  sampling.samples_per_prompt = settings.candidates;
  RH_ASSIGN(const Candidates candidates, Propose(training, prompts, sampling));

  StepResult result;
  for (const Completion& completion : candidates.completions)
    result.tokens += std::ssize(prompts[completion.prompt].tokens) + std::ssize(completion.tokens);
  std::vector<SampleView> samples;
  for (const int i : Select(candidates.scores, settings)) {
    const Completion& completion = candidates.completions[i];
    const Prompt& prompt = prompts[completion.prompt];
    samples.push_back(
        {.prompt = prompt.tokens, .response = completion.tokens, .images = prompt.images});
    result.samples.push_back({{"row", prompt.row},
                              {"prompt_ids", prompt.tokens},
                              {"response_ids", completion.tokens},
                              {"response", candidates.scores[i].text},
                              {"reward", candidates.scores[i].total}});
  }
  result.metrics = {{"reward", candidates.MeanReward()}, {"kept", samples.size()}};
  if (samples.empty()) return result;

  RH_TRY(training.EnterPhase("train"));
  RH_ASSIGN(result.metrics["cross_entropy"], Imitate(training.policy(), std::move(samples)));
  return result;
}

absl::StatusOr<Metrics> Validate(Training& training) {
  const int rows = training.data().size(Dataset::Split::kValidation);
  RH_ASSIGN(const std::vector<Prompt> prompts,
            training.data().Read(Dataset::Split::kValidation, 0, rows));
  Sampling greedy = training.rollout().job_sampling();
  greedy.samples_per_prompt = 1;
  greedy.top_k = 1;
  RH_ASSIGN(const Candidates answers, Propose(training, prompts, greedy));
  training.job().Say(absl::StrCat("the greedy answers score ", answers.MeanReward()));
  return Metrics{{"validation/reward", answers.MeanReward()}};
}

absl::Status Drive(Job& job) {
  RH_ASSIGN(const std::unique_ptr<Training> training, Training::Start(job));
  RH_ASSIGN(const Settings settings, ReadSettings(training->arguments()));
  return training->Run({.step = [&](int /*step*/) { return RunStep(*training, settings); },
                        .validate = [&](int /*step*/) { return Validate(*training); }});
}

}  // namespace

int main() { return RunDriver(Drive); }
