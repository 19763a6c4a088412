// EventFile writes metrics to a TensorBoard event file.
#pragma once

#include "common/file.h"
#include "rankherd/run.h"

namespace rankherd {

class EventFile {
 public:
  // Creates a new event file in `folder`. The file tells TensorBoard to discard what older files
  // hold for `first_step` and later steps.
  static absl::StatusOr<EventFile> Create(const fs::path& folder, int first_step);

  absl::Status Add(const Metrics& metrics) const;

 private:
  explicit EventFile(File file) : file_(std::move(file)) {}

  File file_;
};

}  // namespace rankherd
