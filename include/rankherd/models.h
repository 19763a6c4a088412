// The built-in actors, each as one model whatever its ranks. They come from Training.
//
// A call divides its work among the ranks and gathers their results, and the job's layout has no
// say in the answer. All of these are for the driver's main thread, and none is meant to be derived
// from.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "rankherd/future.h"
#include "rankherd/samples.h"

namespace rankherd {

// By sample, one for each token of its response.
using TokenLogProbs = std::vector<std::vector<float>>;

// PPO's clipped loss, summed over tokens with their weights. Without `old_logprobs` the ratio is 1,
// so the gradient is that of -weight x advantage x log-prob: with an advantage of 1, supervised
// learning.
struct Loss {
  // Divides the logits.
  double temperature = 1;
  // The rest are as the job's keys of these names under `grpo`.
  std::string objective = "ppo";
  double clip_low = 0.2;
  double clip_high = 0.2;
  double dual_clip = 3;
  double kl_coef = 0;
  double entropy_coef = 0;
  // For samples that have `rollout_logprobs`.
  double importance_cap = 2;
};

struct BackwardResult {
  // Sums with the samples' weights.
  double pg_loss = 0;
  double kl_loss = 0;
  // Means over the tokens that have a weight.
  double clip_fraction = 0;
  double ppo_kl = 0;
  double entropy = 0;
  TokenLogProbs logprobs = {};
};

struct UpdateResult {
  double lr = 0;
  // Before clipping.
  double grad_norm = 0;
  // The gradient was not finite, and the weights are as they were.
  bool skipped = false;
};

// The model as it was before training. Samples need to last only until a method returns.
class Reference {
 public:
  virtual Future<TokenLogProbs> LogProbs(std::span<const SampleView> samples,
                                         double temperature) = 0;

 protected:
  ~Reference() = default;
};

// The model under training.
class Policy {
 public:
  // The count of updates so far, across restarts.
  virtual int64_t version() const = 0;
  // Of the step under way, by the job's `optimizer`.
  virtual double scheduled_lr() const = 0;

  virtual Future<TokenLogProbs> LogProbs(std::span<const SampleView> samples,
                                         double temperature) = 0;

  // Replaces the gradient with that of these samples.
  virtual Future<BackwardResult> Backward(std::span<const SampleView> samples,
                                          const Loss& loss) = 0;

  // Waits for the last Backward(), and applies its gradient with AdamW. Unset: scheduled_lr().
  virtual absl::StatusOr<UpdateResult> Update(std::optional<double> lr = {}) = 0;

  // Writes a Hugging Face folder, from the node of rank 0.
  virtual absl::Status Export(const std::filesystem::path& folder) = 0;

 protected:
  ~Policy() = default;
};

// The policy's weights, the job's seed, the step, the round, a prompt's row and a completion's
// number alone decide what is drawn.
struct Sampling {
  int samples_per_prompt = 1;
  // These are as the job's keys of these names under `rollout`.
  int max_new_tokens = 256;
  double temperature = 1;
  double top_p = 1;
  int top_k = 0;
  bool ignore_eos = false;

  // 0: the step under way.
  int step = 0;
  // Tells apart requests that have a step and a prompt in common.
  uint32_t round = 0;
  // For Generation::TakeEnded().
  bool announce = false;
};

// Its value has the completions of the first prompt, then those of the second, and so on.
class [[nodiscard]] Generation : public Future<std::vector<Completion>> {
 public:
  using Ended = std::function<absl::StatusOr<std::vector<Completion>>()>;

  // Generations come from a Rollout; this constructor is not part of the API.
  Generation(Future all, Ended take_ended)
      : Future(std::move(all)), take_ended_(std::move(take_ended)) {}

  // With Sampling::announce: those that have ended since the last time, without their log-probs,
  // and without waiting.
  absl::StatusOr<std::vector<Completion>> TakeEnded() const { return take_ended_(); }

 private:
  Ended take_ended_;
};

// The model that generates.
class Rollout {
 public:
  // Gives it the policy's weights, once all generations so far are over.
  virtual absl::Status Sync() = 0;

  // With the weights of the last Sync(). Unless the job's placement is separate, there must have
  // been no update since.
  virtual Generation Generate(std::span<const Prompt> prompts, const Sampling& sampling) = 0;

  // As the job file has it, with grpo.samples_per_prompt.
  virtual Sampling job_sampling() const = 0;

 protected:
  ~Rollout() = default;
};

// A reward's `max_failures` is a share of `samples`. Consecutive requests may share a budget.
struct FailureBudget {
  int64_t id = 0;
  int samples = 0;
};

struct Scoring {
  // Unset: the request has one to itself.
  std::optional<FailureBudget> budget = {};
  // What Python rewards are told. 0: the step under way.
  int step = 0;
};

// The job's `reward`. It serves one request at a time.
class Rewards {
 public:
  // One score for each completion. Those of a prompt are consecutive.
  virtual Future<std::vector<rankherd::Score>> Score(std::span<const Prompt> prompts,
                                                     std::span<const Completion> completions,
                                                     const Scoring& scoring = {}) = 0;

  virtual FailureBudget NewBudget(int samples) = 0;

 protected:
  ~Rewards() = default;
};

}  // namespace rankherd
