#include "training/run/step_lines.h"

#include <unistd.h>

#include <fstream>

#include "common/status.h"
#include "rankherd/progress.h"
#include "re2/re2.h"

namespace rankherd {

std::optional<int> StepOf(std::string_view lines) {
  static constexpr LazyRE2 kStep = {R"("step": ?(\d+))"};
  int step = 0;
  return RE2::PartialMatch(lines, *kStep, &step) ? std::optional(step) : std::nullopt;
}

absl::StatusOr<LinesOfSteps> FindLinesAfter(const fs::path& path, int step) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + path.string());
  LinesOfSteps found;
  if (!Exists(path)) return found;
  std::ifstream lines(path, std::ios::binary);
  for (std::string line; std::getline(lines, line) && !lines.eof(); ReportProgress()) {
    found.has_later = StepOf(line) > step;
    if (found.has_later) break;
    found.end += std::ssize(line) + 1;
  }
  if (!lines.is_open() || lines.bad())
    return absl::ErrnoToStatus(errno, "cannot read " + path.string());
  return found;
}

absl::Status CutLinesAfter(const fs::path& path, int step) {
  if (!Exists(path)) return absl::OkStatus();
  RH_ASSIGN(const LinesOfSteps lines, FindLinesAfter(path, step));
  if (truncate(path.c_str(), lines.end) == 0) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "cannot cut back " + path.string());
}

}  // namespace rankherd
