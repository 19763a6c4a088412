// This file has the driver's side of what the policy and the critic share: forward passes, a stored
// gradient, updates and exports.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "batch/work_sizes.h"
#include "rankherd/models.h"
#include "training/recovery/kept_samples.h"
#include "training/roles/mesh_calls.h"
#include "training/roles/model_actors.h"
#include "training/roles/non_finite.h"
#include "training/roles/routing_log.h"
#include "training/roles/sampler_gap.h"
#include "training/run/run_folder.h"
#include "training/step_state.h"

namespace rankherd {

// A RoleContext is what the roles need from the training loop.
struct RoleContext {
  Job& job;
  const v1::JobSpec& spec;
  StepState& step;
  const RunFolder& folder;
  // This waits until the rollout, if there is one, no longer uses the caller's devices.
  std::function<void()> make_room;
  SamplerGap& gap;
  // This is null if the job cannot be restarted.
  KeptSamples* kept;
  // This is null without policy.routing_replay.
  RoutingLog* routing;
};

// An Observer is shown the outputs of a call. ObserveGap() returns the one that compares the
// policy's log-probs of `sequences` with the rollout's. The `replica` of `pass` is taken from
// `batch`.
using Observer = std::function<void(const TokenLogProbs&)>;
Observer ObserveGap(SamplerGap& gap, std::span<const Sequence> sequences, const PlannedBatch& batch,
                    SamplerGap::Pass pass);

// If `routing` is not null, the sequences are routed as it has recorded.
template <class Contract>
std::shared_ptr<const PlannedBatch> PlanFor(const RoleActors<Contract>& actors,
                                            std::span<const Sequence> sequences,
                                            RoutingLog* routing) {
  const int64_t given = actors.role.micro_batch_tokens;
  const RoutingLog::Found found =
      routing != nullptr ? routing->Find(sequences) : RoutingLog::Found();
  return std::make_shared<PlannedBatch>(
      sequences, actors.role.mesh,
      given > 0 ? given : AutomaticTokenBudget(actors.on_gpu, TokensOfLargestGroup(sequences)),
      found.replay());
}

// Runs a forward pass on `actors`, and returns the head's output for each target. `memory` is the
// name under which the call's peak memory appears in the step's metrics. `policy_version` is set if
// the outputs are the policy's log-probs.
template <class Contract>
Future<TokenLogProbs> RunForward(const RoleContext& context, const RoleActors<Contract>& actors,
                                 Method<Contract, wire::LogProbsRequest, wire::LogProbs> method,
                                 std::span<const Sequence> sequences,
                                 const wire::LogProbsRequest& request, const std::string& memory,
                                 std::optional<int64_t> policy_version = std::nullopt) {
  context.make_room();
  const std::shared_ptr<const PlannedBatch> batch =
      PlanFor(actors, sequences, policy_version ? context.routing : nullptr);
  const Observer observe =
      policy_version
          ? ObserveGap(context.gap, sequences, *batch,
                       {.version = *policy_version, .temperature = request.temperature()})
          : nullptr;
  return actors.ranks.ScatterShared(method, batch->Requests(request))
      .AndThen([batch, observe, &step = context.step, &role = actors.role, method, memory,
                counts = context.step.under_way()](
                   const std::vector<wire::LogProbs>& replies) -> absl::StatusOr<TokenLogProbs> {
        for (const wire::LogProbs& reply : replies) {
          if (counts) step.RecordPeakMemory(memory, reply.memory().peak_bytes());
        }
        if (role.head != Head::kLanguage) RH_TRY(CheckFinite(replies, role, method.name));
        absl::StatusOr<TokenLogProbs> outputs = batch->BySequence(replies);
        if (observe && outputs.ok()) observe(*outputs);
        return outputs;
      });
}

class TrainedRole {
 public:
  struct Gradient {
    // The loss's metrics, summed over all ranks.
    std::map<std::string, double> metrics;
    TokenLogProbs outputs;
  };

  TrainedRole(const RoleContext& context, const TrainedActors& actors, int64_t version);

  const TrainedActors& actors() const { return actors_; }
  const std::string& name() const { return actors_.role.name; }
  // Returns the name under which the role's peak memory appears in the step's metrics.
  std::string memory_name() const { return is_policy() ? "train" : name(); }
  int64_t version() const { return version_; }
  double scheduled_lr() const;

  void DropGradient() { backward_.clear(); }
  // Adds the gradient of the loss in `request` to the stored one. If `checks` is an error, the call
  // fails with it, and so does Update(), which would otherwise apply a gradient that lacks this
  // part.
  Future<Gradient> Accumulate(const absl::Status& checks, std::span<const Sequence> sequences,
                              wire::BackwardRequest request);
  absl::StatusOr<UpdateResult> Update(std::optional<double> lr, double scale);

  // Exports the weights or the gradient. Either folder may be empty.
  absl::Status Write(const fs::path& model, const fs::path& adapter, bool gradient = false);

  // Returns a NON_FINITE error if too many consecutive steps have skipped an update.
  absl::Status EndStep() { return non_finite_.EndStep(context_.step.number()); }

 private:
  bool is_policy() const { return actors_.role.kind == RoleSpec::Kind::kPolicy; }
  // Waits for `backward_`, and clears it. Returns the ranks' replies to the first call that found a
  // non-finite gradient, or otherwise to the last call.
  absl::StatusOr<std::vector<wire::BackwardReply>> AwaitGradient();

  const RoleContext& context_;
  const TrainedActors& actors_;
  NonFiniteStreak non_finite_;
  int64_t version_;
  // The calls that make up the stored gradient. They are kept until Update() applies it.
  std::vector<Future<std::vector<wire::BackwardReply>>> backward_;
  bool warned_of_pinning_ = false;
  bool warned_of_gpu_ = false;
};

}  // namespace rankherd
