// This file searches and truncates a run's files whose lines are in step order.

#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/file.h"

namespace rankherd {

inline constexpr const char* kMetricsFile = "metrics.jsonl";
inline constexpr const char* kSamplesFile = "samples.jsonl";
inline constexpr const char* kValidationFile = "validation.jsonl";
inline constexpr std::array kStepFiles = {kMetricsFile, kSamplesFile, kValidationFile};

// Returns the value of the first "step" field in `lines`, or nullopt if there is none.
std::optional<int> StepOf(std::string_view lines);

struct LinesOfSteps {
  // The file offset just past the last complete line whose step is at most the given step.
  int64_t end = 0;
  bool has_later = false;
};

// Finds where the lines after `step` begin in the file. A missing file counts as empty.
absl::StatusOr<LinesOfSteps> FindLinesAfter(const fs::path& path, int step);

// Truncates the file to remove the lines after `step`, and also an incomplete last line.
absl::Status CutLinesAfter(const fs::path& path, int step);

}  // namespace rankherd
