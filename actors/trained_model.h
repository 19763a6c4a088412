// This file declares the interface of a trained model's actor, for its callers and its
// implementation.
#pragma once

#include <string_view>

#include "rankherd/method.h"
#include "rankherd/wire/trained_model.pb.h"

namespace rankherd::builtin {

// This actor holds a model under training, which is the policy or a critic. Every method must be
// called on all ranks together, and ranks with the same data-parallel index must get the same
// micro-batches. The same rules apply to the FrozenModel actor.
struct TrainedModel {
  static constexpr std::string_view kType = "trained model";
  using Config = wire::TrainedConfig;

  static constexpr Method<TrainedModel, wire::LogProbsRequest, wire::LogProbs> kLogProbs{
      "logprobs"};
  // This is the same call for a model with a value head, under the name that users should see.
  static constexpr Method<TrainedModel, wire::LogProbsRequest, wire::LogProbs> kValues{"values"};
  // Computes the gradient of these micro-batches, summed over all ranks. It replaces the stored
  // gradient, or is added to it.
  static constexpr Method<TrainedModel, wire::BackwardRequest, wire::BackwardReply> kBackward{
      "backward"};
  // Multiplies the stored gradient by a number.
  static constexpr Method<TrainedModel, wire::ScaleRequest, wire::Nothing> kScale{"scale"};
  // Takes one optimizer step, after which the weights have the requested version. The call is
  // idempotent: a second request for the same version only repeats the reply.
  static constexpr Method<TrainedModel, wire::UpdateRequest, wire::UpdateReply> kUpdate{"update"};
  // Sends the weights to the rollout actor, which receives them in Rollout::kLoadWeights.
  static constexpr Method<TrainedModel, wire::WeightVersion, wire::MemoryUse> kSendWeights{"sync"};
  // Exports the model as a Hugging Face folder. Rank 0 writes the files.
  static constexpr Method<TrainedModel, wire::ExportRequest, wire::ExportReply> kExport{"export"};

  // Starts to write this rank's checkpoint file in the background, from the snapshot of the current
  // state or from a copy of it. Only one save runs at a time.
  static constexpr Method<TrainedModel, wire::SaveRequest, wire::SaveStarted> kSave{"save"};
  static constexpr Method<TrainedModel, wire::Nothing, wire::SaveProgress> kSaveProgress{
      "save_progress"};
  // Checks checkpoint files for damage. Any rank can check any file.
  static constexpr Method<TrainedModel, wire::VerifyRequest, wire::VerifyReply> kVerify{"verify"};
  // Loads a checkpoint or a snapshot, which may have been taken with a different parallel layout.
  // The weights then have its version.
  static constexpr Method<TrainedModel, wire::RestoreRequest, wire::RestoreReply> kRestore{
      "restore"};

  // Records that a step has finished, and takes its snapshot in the background. The reply comes
  // when the snapshot is stored, and later calls do not wait for it. A rank keeps the record and
  // its training state when its worker is reset for a recovery, and kHeld reports what it still
  // has.
  static constexpr Method<TrainedModel, wire::CommitRequest, wire::CommitReply> kCommit{"commit"};
  static constexpr Method<TrainedModel, wire::Nothing, wire::HeldState> kHeld{"held"};

  // Starts or stops recording a trace of the whole worker process, as kTrace does in every role.
  static constexpr Method<TrainedModel, wire::TraceRequest, wire::Trace> kTrace{"trace"};
};

// The survivor actor saves a checkpoint after a job has ended with unsaved steps. It is created
// under a trained role's name, so it inherits that role's state. It uses no collectives, and
// therefore works while other ranks are missing.
struct Survivor {
  static constexpr std::string_view kType = "survivor";
  using Config = wire::Nothing;
  static constexpr Method<Survivor, wire::Nothing, wire::SurvivorState> kDescribe{"describe"};
  // Writes the checkpoint files of the requested ranks, and returns once they are on disk.
  static constexpr Method<Survivor, wire::SharesRequest, wire::SharesReply> kSave{"save"};
};

}  // namespace rankherd::builtin
