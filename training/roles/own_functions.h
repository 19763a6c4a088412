// OwnFunctions runs the Python functions that grpo.objective and grpo.advantage name, each in a
// child process of the driver. The children's side is python/loss_host.py.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "rankherd/models.h"
#include "rankherd/v1/job.pb.h"
#include "runtime/python_process.h"

namespace rankherd {

class OwnFunctions {
 public:
  // The objective's loss, to first order around the current log-probs.
  struct Linearized {
    // A token's slope is the derivative of the weighted loss by its log-prob, over its weight.
    std::vector<std::vector<float>> slopes;
    double loss = 0;
    double ppo_kl = 0;
  };

  // Imports the functions that the job names, if any. `copies` is as in JobInputs::Options.
  static absl::StatusOr<OwnFunctions> Load(const v1::JobSpec& job, const std::string& copies);

  bool has_objective() const { return objective_.has_value(); }
  bool has_advantage() const { return advantage_.has_value(); }

  // Calls the objective on the targets that have a weight, one sequence at a time. An
  // `importance_cap` of 0 turns importance weights off.
  absl::StatusOr<Linearized> Linearize(std::span<const Sequence> sequences,
                                       const TokenLogProbs& logprobs, double importance_cap);
  // This implements Training::OwnAdvantages().
  absl::StatusOr<std::vector<std::vector<double>>> Advantages(
      const std::vector<std::vector<double>>& groups);

 private:
  std::optional<PythonProcess> objective_;
  std::optional<PythonProcess> advantage_;
};

}  // namespace rankherd
