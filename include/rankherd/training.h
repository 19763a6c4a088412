// This file lets a driver train the job's model with its own algorithm.
//
// The driver supplies the function for one step, and Training does the rest. It starts the built-in
// actors in the job's parallel layout, maintains the run folder, saves checkpoints, resumes,
// recovers from faults, stops on request, and exports the model. A restart preserves only the
// trained models, their optimizer state, the position in the data, the step count and
// Training::state(), so a step should not depend on any other state.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "rankherd/models.h"
#include "rankherd/run.h"

namespace rankherd {

// This is the name of the phase in which a step updates the policy. If a fault hits another part of
// the job, the controller lets this phase finish, so that the step is not lost.
inline constexpr std::string_view kTrainPhase = "train";

// Dataset provides the tokenized prompts of the job's `data`.
class Dataset {
 public:
  enum class Split : uint8_t { kTrain, kValidation };

  // Returns the number of prompts in the split. Rows that were dropped are not counted.
  virtual int size(Split split) const = 0;
  // Returns `count` prompts starting at index `first`, in the order of the files.
  virtual absl::StatusOr<std::vector<Prompt>> Read(Split split, int first, int count) = 0;

  // Returns the next `count` training prompts, and moves on to the next epoch when needed. One call
  // never returns the same prompt twice.
  virtual absl::StatusOr<std::vector<Prompt>> Draw(int count) = 0;
  // Peek() returns the prompts that Draw() would return, and Skip() advances past them. Use them
  // when a step needs to read the next step's prompts in advance.
  virtual absl::StatusOr<std::vector<Prompt>> Peek(int count) = 0;
  virtual absl::Status Skip(int count) = 0;

  // Reserve() works like Draw(), but the prompts count as trained only once they have been passed
  // to Consume(). After a restart, those that had not been are drawn again first. Use these two
  // when prompts stay in flight from one step to the next.
  virtual absl::StatusOr<std::vector<Prompt>> Reserve(int count) = 0;
  virtual absl::Status Consume(const Prompt& prompt) = 0;
  // Returns the number of training prompts that have been drawn or reserved in all epochs so far.
  virtual int64_t drawn() const = 0;

  // Converts each sequence of tokens to text, without the special tokens.
  virtual absl::StatusOr<std::vector<std::string>> Decode(
      const std::vector<std::span<const int32_t>>& sequences) = 0;
  // Converts each text to tokens. It applies no chat template, and adds no special tokens.
  virtual absl::StatusOr<std::vector<std::vector<int32_t>>> Encode(
      const std::vector<std::string>& texts) = 0;
  // Returns the tokens at which the model's responses end, such as its end-of-sequence token.
  virtual const std::vector<int32_t>& stop_tokens() const = 0;

 protected:
  ~Dataset() = default;
};

struct StepResult {
  // The metrics for the step's line of metrics.jsonl. Training adds `step`, `timing_s/...` and
  // `perf/...`.
  Metrics metrics = Metrics::object();
  // The number of tokens in the step's prompts and responses, from which throughput is computed.
  int64_t tokens = 0;
  // The lines to append to samples.jsonl if log.samples is on. Training adds `step` to each.
  std::vector<Metrics> samples = {};
  // The figures, curves and samples for the terminal and the dashboard. If the report has no
  // figures, the first few of `metrics` are used as its figures and curves.
  v1::StepReport report = {};
  // Warnings to show to the user after the step.
  std::vector<std::string> warnings = {};
  // The reason why the step did not update the policy, or empty if it did. The reason is shown to
  // the user, and a run in which every step gives one fails.
  std::string no_update = {};
  // Set this if later steps are unlikely to make an update either. A run without any update then
  // fails after its first few steps, and not at its end.
  bool no_update_will_last = false;
  // Up to log.few_samples lines, which take the place of `samples` if log.samples is off. Weights &
  // Biases gets them as a table.
  std::vector<Metrics> few_samples = {};
};

struct Algorithm {
  // Runs one training step. Steps count from 1.
  std::function<absl::StatusOr<StepResult>(int step)> step;
  // Runs validation after the steps that the job's `validation` settings select. The returned
  // metrics are added to that step's metrics.
  std::function<absl::StatusOr<Metrics>(int step)> validate = nullptr;
};

// Training runs the loop around an Algorithm. Use it only on the driver's main thread. Do not
// derive from this class, because it will gain methods.
class Training : public RunInfo {
 public:
  // Validates the job's inputs, takes ownership of the run folder, starts the built-in actors, and
  // restores the policy to the latest step that was preserved. A driver may call it only once.
  static absl::StatusOr<std::unique_ptr<Training>> Start(Job& job);

  // Runs the remaining steps. The driver should return the result.
  virtual absl::Status Run(const Algorithm& algorithm) = 0;

  // Starts a phase of the step, which lasts until the next phase or the end of the step. Its time
  // is added to the metric timing_s/TIMING, or to timing_s/NAME if `timing` is empty. Update the
  // policy and any critic in the phase kTrainPhase.
  //
  // If the job has been asked to stop and this step has not updated any model, EnterPhase()
  // returns CANCELLED, and the step should return that error.
  virtual absl::Status EnterPhase(std::string_view name, std::string_view timing = "") = 0;

  // Appends lines to validation.jsonl, and adds `step` to each. Call it during Algorithm::validate,
  // as often as you like. A validation that a fault interrupts leaves no lines.
  virtual absl::Status LogValidation(const std::vector<Metrics>& responses) = 0;

  virtual Job& job() = 0;
  // Returns the number of steps in the run, which follows from the job's `steps` or `epochs`. It
  // is 0 for `rankherd eval`.
  virtual int total_steps() const = 0;

  // Returns a value that the algorithm may change, which starts as null. It is stored at the end of
  // each step and each validation, and comes back with that step after a recovery or a resume. Its
  // JSON text may have up to 1 MiB.
  virtual nlohmann::json& state() = 0;

  virtual Dataset& data() = 0;
  virtual Policy& policy() = 0;
  // Returns the reference model, or null if grpo.kl_coef is 0.
  virtual Reference* reference() = 0;
  virtual Rollout& rollout() = 0;
  virtual Rewards& rewards() = 0;
  // Returns the critic, or null unless the job has `algorithm: ppo`.
  virtual Critic* critic() = 0;
  // Returns the model that the job lists under `frozen` with this name, or null if there is none.
  virtual Reference* frozen(std::string_view name) = 0;

  // Returns whether grpo.advantage names a Python function, which OwnAdvantages() then calls on the
  // rewards of each group. A reward that is not finite is left out, and gets the advantage 0.
  virtual bool has_own_advantage() const = 0;
  virtual absl::StatusOr<std::vector<std::vector<double>>> OwnAdvantages(
      const std::vector<std::vector<double>>& groups) = 0;
};

}  // namespace rankherd
