// Trains a job's model by an algorithm of the driver's own.
//
// The driver writes one step. Training starts the built-in actors in the job's layout, and around
// the steps it keeps the run folder, saves checkpoints, resumes, recovers from faults, stops when
// it is asked to, and exports the model. Across a restart it keeps the policy, its optimizer, the
// place in the data and the count of steps, so a step should depend on nothing else.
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

// The phase in which a step changes the policy. After a fault elsewhere, the controller lets this
// phase finish, so that the step is not lost.
inline constexpr std::string_view kTrainPhase = "train";

// The job's `data`, tokenized.
class Dataset {
 public:
  enum class Split : uint8_t { kTrain, kValidation };

  // Without the rows that were dropped.
  virtual int size(Split split) const = 0;
  // So many from the index `first` on, in the order of the files.
  virtual absl::StatusOr<std::vector<Prompt>> Read(Split split, int first, int count) = 0;

  // The next training prompts, epoch after epoch, and none twice in one draw.
  virtual absl::StatusOr<std::vector<Prompt>> Draw(int count) = 0;
  // The two halves of Draw(), for a step that reads the prompts of the next.
  virtual absl::StatusOr<std::vector<Prompt>> Peek(int count) = 0;
  virtual absl::Status Skip(int count) = 0;

  // Leaves special tokens out.
  virtual absl::StatusOr<std::vector<std::string>> Decode(
      const std::vector<std::span<const int32_t>>& sequences) = 0;

 protected:
  ~Dataset() = default;
};

struct StepResult {
  // For its line of metrics.jsonl, which also gets `step`, `timing_s/...` and `perf/...`.
  Metrics metrics = Metrics::object();
  // Of its prompts and responses, for the throughput.
  int64_t tokens = 0;
  // With log.samples, the lines of samples.jsonl, which also get `step`.
  std::vector<Metrics> samples = {};
  // Its figures, curves and samples. With no figures, the first metrics serve as both.
  v1::StepReport report = {};
  // Shown after the step.
  std::vector<std::string> warnings = {};
  // If the step has made no update, why not. It is shown, and a run whose steps all say so fails.
  std::string no_update = {};
  // No later step is likely to do better, so such a run fails after its first few.
  bool no_update_will_last = false;
};

struct Algorithm {
  // Steps count from 1.
  std::function<absl::StatusOr<StepResult>(int step)> step;
  // Runs after the steps that the job's `validation` names. Its result joins that step's metrics.
  std::function<absl::StatusOr<Metrics>(int step)> validate = nullptr;
};

// For a driver's main thread. Not meant to be derived from: it will gain methods.
class Training : public RunInfo {
 public:
  // Checks the job's inputs, claims its run folder, starts its actors, and brings the policy to the
  // latest step that has been kept. Once for each driver.
  static absl::StatusOr<std::unique_ptr<Training>> Start(Job& job);

  // Runs the steps that are left. A driver returns its result.
  virtual absl::Status Run(const Algorithm& algorithm) = 0;

  // Says what is under way, until the next phase or the step's end. Its time is added to
  // timing_s/TIMING, or else timing_s/NAME. If the job is to stop and the step has made no update,
  // it returns CANCELLED, for the step to return. Update the policy in kTrainPhase.
  virtual absl::Status EnterPhase(std::string_view name, std::string_view timing = "") = 0;

  virtual Job& job() = 0;
  // From the job's `steps` or `epochs`.
  virtual int total_steps() const = 0;

  virtual Dataset& data() = 0;
  virtual Policy& policy() = 0;
  // Null if grpo.kl_coef is 0.
  virtual Reference* reference() = 0;
  virtual Rollout& rollout() = 0;
  virtual Rewards& rewards() = 0;
};

}  // namespace rankherd
