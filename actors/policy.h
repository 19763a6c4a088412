// The contract of the policy actor, which its callers and its implementation share.
#pragma once

#include <string_view>

#include "rankherd/method.h"
#include "rankherd/wire/policy.pb.h"

namespace rankherd::builtin {

// The model under training. Every method is for all ranks together, and the ranks of one
// data-parallel index get the same micro-batches. So it is with Reference and Rollout.
struct Policy {
  static constexpr std::string_view kType = "policy";
  using Config = wire::PolicyConfig;

  static constexpr Method<Policy, wire::LogProbsRequest, wire::LogProbs> kLogProbs{"logprobs"};
  // Replaces the gradient with that of these micro-batches, summed over all ranks.
  static constexpr Method<Policy, wire::BackwardRequest, wire::BackwardReply> kBackward{"backward"};
  // Applies the gradient to reach the given version. Asked again, it only repeats its reply.
  static constexpr Method<Policy, wire::UpdateRequest, wire::UpdateReply> kUpdate{"update"};
  // The other half of Rollout::kLoadWeights.
  static constexpr Method<Policy, wire::WeightVersion, wire::MemoryUse> kSendWeights{"sync"};
  // Rank 0 writes a Hugging Face folder.
  static constexpr Method<Policy, wire::ExportRequest, wire::ExportReply> kExport{"export"};

  // Takes a snapshot, and starts to write this rank's file of a checkpoint. One at a time.
  static constexpr Method<Policy, wire::SaveRequest, wire::SaveStarted> kSave{"save"};
  static constexpr Method<Policy, wire::Nothing, wire::SaveProgress> kSaveProgress{"save_progress"};
  // Any rank may be given any files.
  static constexpr Method<Policy, wire::VerifyRequest, wire::VerifyReply> kVerify{"verify"};
  // From a checkpoint of any layout. The weights then have its version.
  static constexpr Method<Policy, wire::RestoreRequest, wire::Nothing> kRestore{"restore"};

  // A rank keeps its state when its worker is reset, and with it the last step that was committed.
  static constexpr Method<Policy, stored::Checkpoint, wire::Nothing> kCommit{"commit"};
  static constexpr Method<Policy, wire::Nothing, wire::HeldState> kHeld{"held"};
  // Gives the ranks that lack that version the state of a replica that has it.
  static constexpr Method<Policy, wire::RefillRequest, wire::Nothing> kRefill{"refill"};

  // Starts or ends the trace of the whole worker. So does this method of the other roles.
  static constexpr Method<Policy, wire::TraceRequest, wire::Trace> kTrace{"trace"};
};

// Takes the policy's role in a worker of a job that has ended, and inherits what that held. Its
// ranks never talk to each other.
struct Survivor {
  static constexpr std::string_view kType = "survivor";
  using Config = wire::Nothing;
  static constexpr Method<Survivor, wire::Nothing, wire::SurvivorState> kDescribe{"describe"};
  // Returns once the files are on the disk.
  static constexpr Method<Survivor, wire::SharesRequest, wire::SharesReply> kSave{"save"};
};

}  // namespace rankherd::builtin
