// This file writes one rank's part of a checkpoint in the background, and reads checkpoints back.
#pragma once

#include <atomic>
#include <future>
#include <span>

#include "absl/status/statusor.h"
#include "common/file.h"
#include "rankherd/wire/trained_model.pb.h"
#include "worker/checkpoint/snapshotter.h"

namespace rankherd {

class Saver {
 public:
  bool busy() const;

  // Returns at once, while another thread waits for `copy` and writes it. Do not call this while
  // busy().
  void Start(std::shared_ptr<const ShardLayout> layout, Snapshotter::Copy copy,
             const fs::path& path);

  // Returns the progress of the latest save, without blocking.
  wire::SaveProgress Progress() const;

 private:
  std::atomic<int64_t> written_bytes_ = 0;
  std::shared_future<absl::StatusOr<stored::CheckpointFile>> outcome_;
};

// Fills `states` from a checkpoint through a small buffer. The checkpoint may have been saved with
// any parallel layout.
absl::Status RestoreStates(const fs::path& folder, const stored::RoleState& saved,
                           std::span<const Weights> states);

}  // namespace rankherd
