// The GRPO algorithm, written against the public client library.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

#include "absl/functional/function_ref.h"
#include "common/drill.h"
#include "driver/inputs.h"
#include "driver/model_actors.h"
#include "driver/non_finite.h"
#include "driver/prompt_order.h"
#include "driver/step.h"

namespace rankherd {

class Trainer {
 public:
  Trainer(Job& job, const v1::JobSpec& spec, JobInputs& inputs, ModelActors models,
          ActorGroup<Reward> reward, Drills drills, std::filesystem::path gradients_folder)
      : job_(job),
        spec_(spec),
        inputs_(inputs),
        models_(std::move(models)),
        reward_(std::move(reward)),
        drills_(std::move(drills)),
        gradients_folder_(std::move(gradients_folder)),
        order_(inputs.prompt_count(), spec.seed(), spec.data().shuffle()),
        non_finite_(spec.optimizer().non_finite_steps()) {}

  // Once, before the first step, with the state that the policy is in.
  void Begin(const stored::Checkpoint& state);
  // Its own part of that state, between steps.
  void Describe(stored::Checkpoint& state) const;

  // `go_on` is called between phases. If it says no, the policy is unchanged. There is then no
  // step, and there must be no further one.
  absl::StatusOr<std::optional<Step>> RunStep(int number,
                                              absl::FunctionRef<absl::StatusOr<bool>()> go_on);

  absl::Status Export(const std::string& folder);

 private:
  absl::Status Generate(Step& step);
  absl::Status Score(Step& step);
  absl::Status AddReferenceLogProbs(Step& step);
  absl::Status AddOldLogProbs(Step& step);
  void AddAdvantages(Step& step) const;
  absl::Status Train(Step& step);
  absl::Status TrainOn(Step& step, std::span<Sample> mini_batch);
  absl::Status LogGradient();
  absl::Status SyncWeights(Step& step);

  size_t MiniBatchSamples() const;
  Drills DrillsFor(std::string_view role, int step) const;

  Job& job_;
  const v1::JobSpec& spec_;
  JobInputs& inputs_;
  const ModelActors models_;
  const ActorGroup<Reward> reward_;
  const Drills drills_;
  const std::filesystem::path gradients_folder_;
  PromptOrder order_;
  NonFiniteStreak non_finite_;
  int64_t weight_version_ = 0;
  bool warned_of_pinning_ = false;
};

}  // namespace rankherd
