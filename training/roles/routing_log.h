// RoutingLog remembers which experts the rollout chose for each sample, so that the policy can make
// the same choices when it trains on that sample (routing replay, arXiv 2510.11370).
//
// A sample is found by its tokens and images. So any driver gets replay without passing anything
// along, and a sequence that the rollout has not sampled is routed as usual.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "batch/batch_plan.h"
#include "rankherd/sequence.h"
#include "rankherd/wire/rollout.pb.h"

namespace rankherd {

// This class is thread-safe.
class RoutingLog {
 public:
  // A Found has the routing of some sequences, and keeps it alive.
  struct Found {
    Replay replay() const { return {token_bytes, sequences}; }

    int64_t token_bytes = 0;
    std::vector<SequenceRouting> sequences = {};
    std::vector<std::shared_ptr<const std::string>> owners = {};
  };

  // `choices` is the number of experts that a token visits in all layers together. A sample is kept
  // for `staleness` steps after the one in which it ended.
  RoutingLog(int64_t choices, int staleness)
      : token_bytes_(RoutingBytesPerToken(choices)), staleness_(staleness) {}

  // Adds the samples of one prompt. The first must include the prompt's routing.
  void Add(const Prefix& prompt, std::span<const wire::Completion* const> samples);
  Found Find(std::span<const Sequence> sequences);

  // Forgets the samples that have become too old.
  void BeginStep(int step);
  // Returns the share of the step's calls to Find() that succeeded, counted in sequences.
  double ReplayedShare();

 private:
  struct Entry {
    int step;
    std::shared_ptr<const std::string> prompt;
    std::shared_ptr<const std::string> response;
  };

  const int64_t token_bytes_;
  const int staleness_;
  absl::Mutex mutex_;
  int step_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  int64_t sought_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t found_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace rankherd
