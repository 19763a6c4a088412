// The GRPO algorithm, written against the public client library.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

#include "driver/mesh_calls.h"
#include "driver/non_finite.h"
#include "driver/sampler.h"

namespace rankherd {

class Trainer {
 public:
  // `state` is the one that the policy is in.
  Trainer(const GrpoContext& context, Sampler& sampler, std::filesystem::path gradients_folder,
          const stored::Checkpoint& state);

  // Its own part of that state, after a step.
  void Describe(stored::Checkpoint& state) const;

  // `go_on` is called between phases. If it says no, the policy is unchanged. There is then no
  // step, and there must be no further one.
  absl::StatusOr<std::optional<Step>> RunStep(int number, GoOn go_on);

  absl::Status Export(const std::string& folder);

 private:
  absl::Status AddReferenceLogProbs(Step& step);
  absl::Status AddOldLogProbs(Step& step);
  void AddAdvantages(Step& step) const;
  absl::Status Train(Step& step);
  absl::Status TrainOn(Step& step, std::span<Sample> mini_batch);
  absl::Status ApplyGradient(Step& step, const std::vector<wire::BackwardReply>& backward);
  absl::Status LogGradient();

  template <class Role>
  absl::Status AddLogProbs(Step& step, const ActorGroup<Role>& actors, const PlannedBatch& batch,
                           std::vector<float> Sample::* field, const Drills& drills);

  size_t MiniBatchSamples() const;

  const GrpoContext& context_;
  const v1::JobSpec& spec_;
  Sampler& sampler_;
  const std::filesystem::path gradients_folder_;
  NonFiniteStreak non_finite_;
  int64_t weight_version_;
  bool warned_of_pinning_ = false;
};

}  // namespace rankherd
