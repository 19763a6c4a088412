// Writes metrics as a file of TensorBoard's events.
#pragma once

#include "common/file.h"
#include "rankherd/run.h"

namespace rankherd {

class EventFile {
 public:
  // A new file in `folder`. For a reader, it replaces what older ones say from `first_step` on.
  static absl::StatusOr<EventFile> Create(const fs::path& folder, int first_step);

  absl::Status Add(const Metrics& metrics) const;

 private:
  explicit EventFile(File file) : file_(std::move(file)) {}

  File file_;
};

}  // namespace rankherd
