// Writes one rank's part of a checkpoint in the background, and reads one back.
#pragma once

#include <atomic>
#include <future>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/file.h"
#include "rankherd/wire/policy.pb.h"
#include "worker/memory/host_memory.h"

namespace rankherd {

// The replicas share the work evenly whatever their ZeRO stage, and each element is written once.
class Saver {
 public:
  // `layout` is that of the states. Its snapshot is allocated here, and serves every save.
  Saver(const WeightLayout& layout, HostMemory& host);

  int rank() const { return snapshot_.front().layout->rank; }
  bool busy() const;

  // Returns once it has a copy of `states`, which are those of kSavedStates. Not while busy().
  void Start(std::span<const Weights> states, const fs::path& folder);

  // Of the latest save. It does not block.
  wire::SaveProgress Progress() const;

 private:
  // OUT_OF_RANGE, with the name of a tensor, if that is not finite.
  absl::StatusOr<stored::CheckpointFile> Write(const fs::path& folder);

  std::vector<Weights> snapshot_;
  std::atomic<int64_t> written_bytes_ = 0;
  std::shared_future<absl::StatusOr<stored::CheckpointFile>> outcome_;
};

// Fills `states` from a checkpoint of any layout, through a small buffer.
absl::Status RestoreStates(const fs::path& folder, const stored::Checkpoint& manifest,
                           std::span<const Weights> states);

}  // namespace rankherd
