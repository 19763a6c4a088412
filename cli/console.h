// Console prints a job's progress. On a terminal it redraws one "live" line in place, and on any
// other stream it prints plain lines.
#pragma once

#include <cstdio>
#include <string_view>
#include <vector>

#include "rankherd/wire/control.pb.h"

namespace rankherd {

class Console {
 public:
  explicit Console(FILE* stream);
  ~Console() { EndLiveLine(); }

  void Say(std::string_view line);
  // Prints a line of progress. On a terminal, the next output replaces this line.
  void ShowProgress(std::string_view line);
  void Show(const wire::Note& note);
  // Prints `page`. On a terminal, it clears the screen first, and prints only the lines that fit
  // unless `whole` is true.
  void ShowPage(std::string_view page, bool whole) const;

  // Ends the line that is being redrawn in place. A step's line stays on the screen, and any other
  // progress line is erased.
  void EndLiveLine();

 private:
  void Write(std::string_view text) const;

  FILE* const stream_;
  const bool is_terminal_;
  bool has_live_line_ = false;
  bool live_line_is_step_ = false;
  std::vector<double> history_;
};

}  // namespace rankherd
