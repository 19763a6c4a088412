#include "cli/console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "cli/render.h"
#include "common/os/process.h"
#include "common/text.h"

namespace rankherd {
namespace {

constexpr std::string_view kEraseLine = "\r\x1b[K";
constexpr std::string_view kClearScreen = "\x1b[H\x1b[J";
// Line wrapping is turned off for a live line, because kEraseLine erases only one row.
constexpr std::string_view kWrapOff = "\x1b[?7l";
constexpr std::string_view kWrapOn = "\x1b[?7h";

}  // namespace

Console::Console(FILE* stream)
    : stream_(stream), is_terminal_(isatty(fileno(stream)) != 0 && GetEnv("TERM") != "dumb") {}

void Console::Write(std::string_view text) const {
  std::fwrite(text.data(), 1, text.size(), stream_);
  std::fflush(stream_);
}

void Console::EndLiveLine() {
  if (has_live_line_) Write(live_line_is_step_ ? "\n" : kEraseLine);
  has_live_line_ = false;
}

void Console::Say(std::string_view line) {
  EndLiveLine();
  // Continuation lines are indented, so that text from a job cannot pose as a separate message.
  Write(absl::StrReplaceAll(Printable(line), {{"\n", "\n  "}}) + "\n");
}

void Console::ShowProgress(std::string_view line) {
  if (!is_terminal_) {
    Say(line);
    return;
  }
  Write(absl::StrCat(kEraseLine, kWrapOff, OneLine(line), kWrapOn));
  has_live_line_ = true;
  live_line_is_step_ = false;
}

void Console::ShowPage(std::string_view page, bool whole) const {
  if (!is_terminal_) {
    Write(absl::StrCat(page, "\n"));
    return;
  }
  winsize size = {};
  const bool is_limited =
      !whole && ioctl(fileno(stream_), TIOCGWINSZ, &size) == 0 && size.ws_row > 2;
  std::vector<std::string> lines = absl::StrSplit(absl::StripSuffix(page, "\n"), '\n');
  if (const size_t shown = size.ws_row - 2; is_limited && lines.size() > shown + 1) {
    const size_t hidden = lines.size() - shown;
    lines.resize(shown);
    lines.push_back(absl::StrCat("and ", hidden, " more lines"));
  }
  Write(
      absl::StrCat(kClearScreen, whole ? "" : kWrapOff, absl::StrJoin(lines, "\n"), "\n", kWrapOn));
}

void Console::Show(const wire::Note& note) {
  if (note.has_text()) {
    Say(note.text());
  } else if (note.has_transient()) {
    ShowProgress(note.transient());
  } else {
    const auto& figures = note.step().figures();
    if (is_terminal_ && !figures.empty() && std::isfinite(figures[0].value()))
      history_.push_back(figures[0].value());
    ShowProgress(RenderStep(note.step(), history_));
    live_line_is_step_ = true;
  }
}

}  // namespace rankherd
