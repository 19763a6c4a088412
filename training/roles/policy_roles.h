// This file implements the driver's side of the policy and the reference, which are the two roles
// that compute the log-probs of given sequences.
#pragma once

#include <functional>
#include <optional>

#include "rankherd/models.h"
#include "training/roles/model_actors.h"
#include "training/roles/non_finite.h"
#include "training/run/run_folder.h"
#include "training/step_state.h"

namespace rankherd {

// A MakeRoom waits until the rollout, if there is one, no longer uses the caller's devices.
using MakeRoom = std::function<void()>;

// With LoRA there are no reference actors, and the policy's actors compute without their adapters.
class ReferenceRole final : public Reference {
 public:
  ReferenceRole(const ModelActors& models, MakeRoom make_room, const v1::JobSpec& spec,
                StepState& step)
      : models_(models), make_room_(std::move(make_room)), spec_(spec), step_(step) {}

  using Reference::LogProbs;
  Future<TokenLogProbs> LogProbs(std::span<const Sequence> sequences, double temperature) override;

 private:
  const ModelActors& models_;
  const MakeRoom make_room_;
  const v1::JobSpec& spec_;
  StepState& step_;
};

class PolicyRole final : public Policy {
 public:
  PolicyRole(const ModelActors& models, MakeRoom make_room, Job& job, const v1::JobSpec& spec,
             StepState& step, const RunFolder& folder, int64_t version);

  int64_t version() const override { return version_; }
  double scheduled_lr() const override;
  using Policy::Backward, Policy::LogProbs;
  Future<TokenLogProbs> LogProbs(std::span<const Sequence> sequences, double temperature) override;
  Future<BackwardResult> Backward(std::span<const Sequence> sequences, const Loss& loss) override;
  Future<BackwardResult> Accumulate(std::span<const Sequence> sequences, const Loss& loss) override;
  absl::StatusOr<UpdateResult> Update(std::optional<double> lr, double scale) override;
  absl::Status Export(const std::filesystem::path& folder) override;

  // Writes the run folder's model, and its adapters if it has any.
  absl::Status ExportResults();

  // Returns a NON_FINITE error if too many consecutive steps have skipped an update.
  absl::Status EndStep() { return non_finite_.EndStep(step_.number()); }

 private:
  // Waits for `backward_`, and clears it. Returns the ranks' replies to the first call that found a
  // non-finite gradient, or otherwise to the last call.
  absl::StatusOr<std::vector<wire::BackwardReply>> AwaitGradient();
  // Either folder may be empty.
  absl::Status Write(const fs::path& model, const fs::path& adapter, bool gradient);

  const ModelActors& models_;
  const MakeRoom make_room_;
  Job& job_;
  const v1::JobSpec& spec_;
  StepState& step_;
  const RunFolder& folder_;
  NonFiniteStreak non_finite_;
  int64_t version_;
  // The calls that make up the stored gradient. They are kept until Update() applies it.
  std::vector<Future<std::vector<wire::BackwardReply>>> backward_;
  bool warned_of_pinning_ = false;
};

}  // namespace rankherd
