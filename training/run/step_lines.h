// The files of a run folder that have lines for each step, in the order of the steps.

#pragma once

#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/file.h"

namespace rankherd {

inline constexpr const char* kMetricsFile = "metrics.jsonl";
inline constexpr const char* kSamplesFile = "samples.jsonl";

// Returns the step of the first line, if it has one.
std::optional<int> StepOf(std::string_view lines);

struct LinesOfSteps {
  // The offset after the last whole line up to the step.
  int64_t end = 0;
  bool has_later = false;
};

// A file that is not there counts as empty.
absl::StatusOr<LinesOfSteps> FindLinesAfter(const fs::path& path, int step);

// It also drops a last line that was cut short.
absl::Status CutLinesAfter(const fs::path& path, int step);

}  // namespace rankherd
