// The actor types of test-worker.
#pragma once

#include "google/protobuf/struct.pb.h"
#include "google/protobuf/wrappers.pb.h"
#include "rankherd/method.h"
#include "rankherd/wire/rollout.pb.h"
#include "rankherd/wire/trained_model.pb.h"

namespace rankherd {

using Text = google::protobuf::BytesValue;
using List = google::protobuf::ListValue;

inline Text TextOf(std::string value) {
  Text text;
  text.set_value(std::move(value));
  return text;
}

struct Probe {
  static constexpr std::string_view kType = "probe";
  // What rank 1's constructor does while the others wait for it in group "all": "throw", "hang" or
  // "return". Empty: nobody joins.
  using Config = Text;

  // Appends to the worker's journal, which all its probes share, and returns the journal.
  static constexpr Method<Probe, Text, Text> kRecord{"record"};
  static constexpr Method<Probe, Text, Text> kReverse{"reverse"};
  // Returns the rank once for each item.
  static constexpr Method<Probe, List, List> kClaim{"claim"};
  // Returns once the file exists.
  static constexpr Method<Probe, Text, Text> kAwaitFile{"await_file"};
  // Rank 1 returns an error; the others go on as kAwaitFile.
  static constexpr Method<Probe, Text, Text> kRefuse{"refuse"};
  // "throw", "refuse", "exit" or "overflow".
  static constexpr Method<Probe, Text, Text> kMisbehave{"misbehave"};
  static constexpr Method<Probe, Text, Text> kEcho{"echo"};
  // Writes the file, and returns once its caller has given the call up.
  static constexpr Method<Probe, Text, Text> kAwaitCancel{"await_cancel"};
  // Makes each collective of the public API in the group of that name, and lists the results.
  static constexpr Method<Probe, Text, Text> kCollect{"collect"};
  // Gives the text and its rank to the bootstrap all-gather of group "all", and returns the
  // results.
  static constexpr Method<Probe, Text, Text> kGather{"gather"};
  // Defers its reply. "hold" gets none until a "free" answers all held calls, newest first; "late"
  // is held with a short deadline; and "drop" is forgotten.
  static constexpr Method<Probe, Text, Text> kDefer{"defer"};
  static constexpr Method<Probe, Text, Text> kUnregistered{"unregistered"};
};

struct Conformance {
  static constexpr std::string_view kType = "conformance";
  // "Ucc" or "Nccl".
  using Config = Text;

  // Connects group "conformance" afresh, and runs the named case on it.
  static constexpr Method<Conformance, Text, Text> kRun{"run"};
};

struct Mishaps {
  static constexpr std::string_view kType = "mishaps";
  // The back end with which it connects groups "first" and "second".
  using Config = Text;

  static constexpr Method<Mishaps, Text, Text> kRun{"run"};
};

// A policy, and beside it a reference and a rollout, whose methods are those of actors/.
struct Models {
  static constexpr std::string_view kType = "models";
  using Config = wire::Nothing;

  static constexpr Method<Models, wire::TrainedConfig, wire::Nothing> kStartPolicy{"policy"};
  static constexpr Method<Models, wire::FrozenConfig, wire::Nothing> kStartReference{"reference"};
  static constexpr Method<Models, wire::RolloutConfig, wire::Nothing> kStartRollout{"rollout"};
  static constexpr Method<Models, wire::Nothing, wire::Nothing> kStop{"stop"};

  static constexpr Method<Models, wire::BackwardRequest, wire::BackwardReply> kBackward{"backward"};
  static constexpr Method<Models, wire::ScaleRequest, wire::Nothing> kScale{"scale"};
  static constexpr Method<Models, wire::UpdateRequest, wire::UpdateReply> kUpdate{"update"};
  static constexpr Method<Models, wire::ExportRequest, wire::ExportReply> kExport{"export"};
  static constexpr Method<Models, wire::LogProbsRequest, wire::LogProbs> kLogProbs{"logprobs"};
  static constexpr Method<Models, wire::WeightVersion, wire::MemoryUse> kSync{"sync"};
  static constexpr Method<Models, wire::StepRequest, wire::StepReply> kStep{"generate"};
  static constexpr Method<Models, wire::Nothing, wire::Nothing> kRelease{"release"};
};

}  // namespace rankherd
