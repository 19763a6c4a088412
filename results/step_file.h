// StepFile reads a run's file of JSON lines in step order, such as metrics.jsonl, in bounded
// memory. The file may be damaged or still being written. Only whole lines that begin with a step
// count.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "common/file.h"
#include "nlohmann/json.hpp"

namespace rankherd {

using ResultJson = nlohmann::ordered_json;

// Opens a file of a run for reading. It returns nullopt unless that is a regular file which, with
// all links resolved, lies inside the run's folder.
std::optional<File> OpenInside(const fs::path& run, std::string_view name);

// Returns the text that follows the first `"key":` in a line. `quoted_key` includes the quotes and
// the colon, and so cannot occur within a string.
std::string_view TextAfter(std::string_view line, std::string_view quoted_key);
// Returns the finite number with which `text` begins, if there is one.
std::optional<double> NumberAt(std::string_view text);

// Returns a line as an object without its lists of tokens, or null if the line is damaged.
ResultJson ParseLine(std::string_view line);

class StepFile {
 public:
  struct Line {
    int step;
    int64_t offset;
    std::string_view text;
  };

  // A file that cannot be opened has no lines.
  StepFile(const fs::path& run, std::string_view name);

  int64_t size() const { return size_; }

  // Visits the lines that begin at or after `offset`, until `visit` returns false.
  void ForEach(int64_t offset, absl::FunctionRef<bool(const Line&)> visit) const;
  // Returns an offset from which the first line is the first one of `step` or of a later step.
  int64_t Find(int step) const;
  // These two return the text of a line, or "" if there is none.
  std::string LineFrom(int64_t offset) const;
  std::string LastLine() const;
  std::optional<int> LastStep() const;

 private:
  std::optional<File> file_;
  int64_t size_ = 0;
};

}  // namespace rankherd
