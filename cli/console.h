// A job's progress on a stream: one live line on a terminal, and plain lines anywhere else.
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
  // A terminal replaces it with the next line.
  void ShowProgress(std::string_view line);
  void Show(const wire::Note& note);
  // A terminal shows it in place of the last, and unless it is to be `whole`, only what fits.
  void ShowPage(std::string_view page, bool whole) const;

  // Keeps the last step's line on the screen, and drops any other live line.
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
