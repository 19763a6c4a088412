// This file writes one rank's part of a checkpoint in the background, and reads checkpoints back.
#pragma once

#include <atomic>
#include <future>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/file.h"
#include "rankherd/wire/trained_model.pb.h"
#include "worker/memory/host_memory.h"

namespace rankherd {

// Saver writes a distributed checkpoint asynchronously. The data-parallel replicas share the
// writing evenly at any ZeRO stage, and each element is written only once.
class Saver {
 public:
  // `layout` is the layout of the states that will be saved. The host snapshot is allocated here,
  // and every save reuses it.
  Saver(const WeightLayout& layout, HostMemory& host);

  int rank() const { return snapshot_.front().layout->rank; }
  bool busy() const;

  // Copies `states` into the snapshot, and then returns while another thread writes them. `states`
  // are in the order of kSavedStates. Do not call this while busy().
  void Start(std::span<const Weights> states, const fs::path& path);

  // Returns the progress of the latest save, without blocking.
  wire::SaveProgress Progress() const;

 private:
  // Writes the snapshot. If a tensor is not finite, returns OUT_OF_RANGE with that tensor's name.
  absl::StatusOr<stored::CheckpointFile> Write(const fs::path& path);

  std::vector<Weights> snapshot_;
  std::atomic<int64_t> written_bytes_ = 0;
  std::shared_future<absl::StatusOr<stored::CheckpointFile>> outcome_;
};

// Fills `states` from a checkpoint through a small buffer. The checkpoint may have been saved with
// any parallel layout.
absl::Status RestoreStates(const fs::path& folder, const stored::RoleState& saved,
                           std::span<const Weights> states);

}  // namespace rankherd
