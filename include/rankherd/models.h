// This file presents each built-in actor (policy, critic, reference, rollout and rewards) as one
// object, however many ranks it has. A driver gets these objects from Training.
//
// A call divides its work among the ranks and gathers their results, and the answer does not depend
// on the job's parallel layout. Use these classes only on the driver's main thread, and do not
// derive from them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "rankherd/episode.h"
#include "rankherd/future.h"
#include "rankherd/samples.h"
#include "rankherd/sequence.h"

namespace rankherd {

// Log-probabilities, indexed by sequence and then by the token's index in Sequence::tokens, which
// for a SampleView is its response. A token that is not a target has 0.
using TokenLogProbs = std::vector<std::vector<float>>;

// Loss holds the settings of a loss, which is a weighted sum over the targets. If the sequences
// have no `old_logprobs`, the probability ratio is 1, so the gradient of "ppo", "gspo" and "cispo"
// equals the gradient of -weight * advantage * log-prob. With an advantage of 1, that is supervised
// fine-tuning (SFT).
//
// The objective "linear" is the sum of weight * log-prob. Its weights may be negative, and it takes
// no `kl_coef`, `entropy_coef` or `rollout_logprobs`. With it, a driver can train on any function
// of the log-probs: it gets them from LogProbs(), and passes the derivatives as weights.
//
// If the job's grpo.objective names a Python function, that value is an objective too.
struct Loss {
  // The logits are divided by this temperature.
  double temperature = 1;
  // The next seven fields mean the same as the job file's keys of the same names under `grpo`.
  std::string objective = "ppo";
  double clip_low = 0.2;
  double clip_high = 0.2;
  double dual_clip = 3;
  double kl_coef = 0;
  double entropy_coef = 0;
  // The cap of truncated importance sampling (TIS). It applies only to samples that have
  // `rollout_logprobs`.
  double importance_cap = 2;
  // Further settings by name, for an objective that has its own.
  std::map<std::string, double> settings = {};
};

struct BackwardResult {
  // The policy-gradient loss and the KL loss are sums over tokens, with the samples' weights.
  double pg_loss = 0;
  double kl_loss = 0;
  // The next three values are means over the tokens whose weight is not zero.
  double clip_fraction = 0;
  double ppo_kl = 0;
  double entropy = 0;
  TokenLogProbs logprobs = {};
  // Any further metrics that the objective reports, which are also such means.
  std::map<std::string, double> metrics = {};
};

struct UpdateResult {
  double lr = 0;
  // The norm of the gradient before it was clipped.
  double grad_norm = 0;
  // True if the gradient was not finite, in which case the weights were left unchanged.
  bool skipped = false;
};

// Reference is a frozen copy of the initial model, or with LoRA the policy without its adapters.
// The sequences that are passed to a method only need to stay alive until the method returns, and
// not until its future is ready.
class Reference {
 public:
  virtual Future<TokenLogProbs> LogProbs(std::span<const Sequence> sequences,
                                         double temperature) = 0;
  Future<TokenLogProbs> LogProbs(std::span<const SampleView> samples, double temperature) {
    return LogProbs(ToSequences(samples), temperature);
  }

 protected:
  ~Reference() = default;
};

// Policy is the model under training. If the rollout is colocated with it, a call of the policy or
// the reference first waits for all generation to finish.
class Policy {
 public:
  // Returns the number of updates so far, including those before a restart.
  virtual int64_t version() const = 0;
  // Returns the learning rate that the job's `optimizer` settings give for the current step.
  virtual double scheduled_lr() const = 0;

  virtual Future<TokenLogProbs> LogProbs(std::span<const Sequence> sequences,
                                         double temperature) = 0;
  Future<TokenLogProbs> LogProbs(std::span<const SampleView> samples, double temperature) {
    return LogProbs(ToSequences(samples), temperature);
  }

  // Runs the forward and backward passes on these sequences. Their gradient replaces the stored
  // gradient.
  virtual Future<BackwardResult> Backward(std::span<const Sequence> sequences,
                                          const Loss& loss) = 0;
  Future<BackwardResult> Backward(std::span<const SampleView> samples, const Loss& loss) {
    return Backward(ToSequences(samples), loss);
  }

  // Works like Backward(), but adds to the gradient that has been stored since the last Update().
  virtual Future<BackwardResult> Accumulate(std::span<const Sequence> sequences,
                                            const Loss& loss) = 0;

  // Waits for the stored gradient, multiplies it by `scale`, and applies it with AdamW. The scale
  // lets a driver start on a batch before it knows the loss's denominator. If `lr` is not given,
  // scheduled_lr() is used.
  virtual absl::StatusOr<UpdateResult> Update(std::optional<double> lr = {}, double scale = 1) = 0;

  // Writes the model to `folder` in Hugging Face format, with any adapters merged into it. The node
  // of rank 0 writes the files.
  virtual absl::Status Export(const std::filesystem::path& folder) = 0;

 protected:
  ~Policy() = default;
};

// A critic's values, indexed like TokenLogProbs. A token's value is that of the state in which the
// token was chosen, so it depends only on what comes before the token.
using TokenValues = std::vector<std::vector<float>>;

struct ValueLossResult {
  // The sum over tokens of weight * max(error², clipped error²) / 2.
  double loss = 0;
  // The share of the tokens with a weight for which the clipped error was the larger one.
  double clip_fraction = 0;
};

// Critic is the value model of a job with `algorithm: ppo`. Its methods work like those of Policy,
// and its state is saved and restored together with the policy's.
class Critic {
 public:
  virtual int64_t version() const = 0;
  // Returns critic.lr, under the schedule of the job's `optimizer`.
  virtual double scheduled_lr() const = 0;

  virtual Future<TokenValues> Values(std::span<const Sequence> sequences) = 0;

  // The sequences must have `returns`. For the clipped error, a value is first moved to within
  // `value_clip` of its entry in `old_values`.
  virtual Future<ValueLossResult> Backward(std::span<const Sequence> sequences,
                                           double value_clip) = 0;
  virtual Future<ValueLossResult> Accumulate(std::span<const Sequence> sequences,
                                             double value_clip) = 0;
  virtual absl::StatusOr<UpdateResult> Update(std::optional<double> lr = {}, double scale = 1) = 0;

 protected:
  ~Critic() = default;
};

// Sampling holds the settings of a generation request. Sampling is deterministic: the tokens depend
// only on these settings, the policy's weights, the job's seed, the prompt and its row, and the
// completion's number.
struct Sampling {
  int samples_per_prompt = 1;
  // The next five fields mean the same as the job file's keys of the same names under `rollout`.
  int max_new_tokens = 256;
  double temperature = 1;
  double top_p = 1;
  int top_k = 0;
  bool ignore_eos = false;

  // The step that seeds the random numbers. If this is 0, the current step is used.
  int step = 0;
  // A further seed. Requests for the same step and prompt need different rounds to get different
  // samples.
  uint32_t round = 0;
  // Whether completions are collected as they finish, for Generation::TakeEnded().
  bool announce = false;

  // These two also mean the same as the keys under `rollout`.
  double min_p = 0;
  std::vector<std::string> stop = {};
  // Requests with the same nonzero number go to one replica of the rollout, whose prefix cache then
  // has their earlier turns. Give each turn its own `round`.
  int64_t conversation = 0;
};

// A Generation is the future of a generation request. Its value lists the completions of the first
// prompt, then those of the second prompt, and so on.
class [[nodiscard]] Generation : public Future<std::vector<Completion>> {
 public:
  using Ended = std::function<absl::StatusOr<std::vector<Completion>>()>;

  // Generations come from a Rollout; this constructor is not part of the API.
  Generation(Future all, std::vector<Future> by_prompt, Ended take_ended)
      : Future(std::move(all)),
        by_prompt_(std::move(by_prompt)),
        take_ended_(std::move(take_ended)) {}

  // Returns the future of one prompt's completions, which is ready as soon as those have finished.
  const Future& OfPrompt(int index) const { return by_prompt_.at(index); }

  // Returns the completions that have finished since the last call. It does not block, and returns
  // completions only if Sampling::announce was set.
  absl::StatusOr<std::vector<Completion>> TakeEnded() const { return take_ended_(); }

 private:
  std::vector<Future> by_prompt_;
  Ended take_ended_;
};

// A FailureBudget limits how often a reward or an episode may fail. Their `max_failures` is a
// fraction of `samples`. Any number of requests may share one budget, and all copies of a budget
// count together. This class is thread-safe.
class FailureBudget {
 public:
  // The source of an episode's failure. A reward's source is its index in the job's list.
  static constexpr int kEpisodes = -1;

  explicit FailureBudget(int samples);

  int samples() const { return samples_; }
  // Counts one more failure of `source`, and returns how many it has had.
  int CountFailure(int source) const;

 private:
  struct Counts;

  int samples_;
  std::shared_ptr<Counts> counts_;
};

// Rollout is the inference engine that samples completions. Requests join and leave its running
// batch at any time, and cancelling a future frees the request's share of the KV cache. A request
// that could never fit into the cache fails with OUT_OF_RANGE, and the others go on.
class Rollout {
 public:
  // Gives the rollout the policy's current weights, after all earlier generations have finished.
  virtual absl::Status Sync() = 0;

  // Works like Sync(), but with `placement: separate` it does not wait for unfinished requests.
  // They get the new weights between two tokens, and their earlier tokens' keys and values are
  // computed again. So each token is drawn exactly from the version that Completion::versions gives
  // for it.
  virtual absl::Status SyncInFlight() = 0;

  // Samples completions with the weights of the last sync. Unless the job has `placement:
  // separate`, the policy must not have been updated since that sync. If rollout.max_staleness is
  // 0, calls run one after another, and their results have the same bits in every run with the same
  // layout.
  virtual Generation Generate(std::span<const Prompt> prompts, const Sampling& sampling) = 0;

  // Works like Generate() for one prompt, but joins the running batch at once, and its tokens stay
  // in the prefix cache. What shares a batch then depends on timing, and so does the results'
  // rounding.
  virtual Future<std::vector<Completion>> Submit(const Prompt& prompt,
                                                 const Sampling& sampling) = 0;

  // Runs the job's `episode` for each sample of each prompt, which must come from the job's data.
  // All episodes run at once, so their rounding depends on timing. Failures count against `budget`,
  // or against a budget of their own.
  virtual Generation RunEpisodes(std::span<const Prompt> prompts, const Sampling& sampling,
                                 const std::optional<FailureBudget>& budget = {}) = 0;

  // Returns the sampling settings of the job file, including grpo.samples_per_prompt.
  virtual Sampling job_sampling() const = 0;

 protected:
  ~Rollout() = default;
};

struct Scoring {
  // The budget that this request's failures count against. If this is unset, the request gets a
  // budget of its own.
  std::optional<FailureBudget> budget = {};
  // The step number that is passed to Python rewards. If this is 0, the current step is used.
  int step = 0;
};

// Rewards runs the functions and models that the job lists under `reward`. It works on many
// requests at once. If a reward model is colocated with the rollout, Score() first waits for all
// generation to finish.
class Rewards {
 public:
  // Returns one score for each completion. The completions of each prompt must be consecutive.
  // An episode's own reward is added to its score.
  virtual Future<std::vector<rankherd::Score>> Score(std::span<const Prompt> prompts,
                                                     std::span<const Completion> completions,
                                                     const Scoring& scoring = {}) = 0;

  virtual FailureBudget NewBudget(int samples) = 0;

 protected:
  ~Rewards() = default;
};

}  // namespace rankherd
