#include "cli/render.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/time/time.h"
#include "common/text.h"

namespace rankherd {
namespace {

using Table = std::vector<std::vector<std::string>>;

std::string RenderTable(const Table& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i)
      absl::StrAppendFormat(&line, "%-*s  ", widths[i], row[i]);
    absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  return text;
}

std::string ListActors(const google::protobuf::RepeatedPtrField<v1::ActorRef>& actors) {
  constexpr int kShown = 6;
  std::vector<std::string> names;
  for (int i = 0; i < std::min(actors.size(), kShown); ++i) {
    names.push_back(absl::StrCat(actors[i].role(), "/", actors[i].rank()));
  }
  if (actors.size() > kShown)
    names.push_back(absl::StrCat("and ", actors.size() - kShown, " more"));
  return absl::StrJoin(names, ", ");
}

// The end of the one piece of evidence that says the most.
std::string RenderEvidence(const v1::Error& error) {
  constexpr int64_t kLines = 16;
  for (const char* name : {"traceback", "log_tail"}) {
    const auto found = error.evidence().fields().find(name);
    if (found == error.evidence().fields().end()) continue;
    const std::vector<std::string_view> lines =
        absl::StrSplit(found->second.string_value(), '\n', absl::SkipWhitespace());
    std::string text =
        lines.empty() ? "" : absl::StrCat("  ", absl::StrReplaceAll(name, {{"_", " "}}), ":\n");
    for (const std::string_view line : std::span(lines).last(std::min(std::ssize(lines), kLines))) {
      absl::StrAppend(&text, "    ", ValidUtf8(line.substr(0, 200)), "\n");
    }
    return text;
  }
  return "";
}

std::string Sparkline(std::span<const double> history) {
  static constexpr std::array kBars = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  constexpr size_t kWidth = 24;
  // A long run is drawn whole, a bar for each stretch of steps.
  const size_t bars = std::min(history.size(), kWidth);
  std::vector<double> means;
  for (size_t bar = 0; bar < bars; ++bar) {
    const size_t first = bar * history.size() / bars;
    const size_t end = (bar + 1) * history.size() / bars;
    double sum = 0;
    for (size_t i = first; i < end; ++i) sum += history[i];
    means.push_back(sum / static_cast<double>(end - first));
  }
  const auto [low, high] = std::ranges::minmax(means);
  std::string line;
  for (const double mean : means) {
    const double level = (mean - low) / (high - low);
    line += kBars[std::isfinite(level) ? std::lround(level * 7) : 0];
  }
  return line;
}

}  // namespace

std::string RenderError(const v1::Error& error) {
  const std::string summary = absl::StrReplaceAll(error.summary().substr(0, 2000), {{"\n", " "}});
  std::string text = v1::Error::Kind_Name(error.kind());
  if (error.step() > 0) absl::StrAppend(&text, " in step ", error.step(), " (", error.phase(), ")");
  absl::StrAppend(&text, ": ", ValidUtf8(summary), "\n");
  if (!error.culprits().empty()) {
    absl::StrAppend(&text, "  at fault: ", ListActors(error.culprits()), "\n");
    if (!error.affected().empty())
      absl::StrAppend(&text, "  affected: ", ListActors(error.affected()), "\n");
  }
  text += RenderEvidence(error);
  if (!error.hint().empty()) absl::StrAppend(&text, "  hint: ", error.hint(), "\n");
  return Printable(text);
}

std::string RenderStatus(const v1::ClusterStatus& status, bool detailed) {
  Table nodes = {{"NODE", "STATE", "DEVICE", "SLOTS", "FREE"}};
  for (const v1::NodeStatus& node : status.nodes()) {
    nodes.push_back({node.name(), node.state(), node.device(), absl::StrCat(node.slots()),
                     absl::StrCat(node.free_slots())});
  }
  Table jobs = {{"JOB", "NAME", "STATE", "STEP", ""}};
  Table actors = {{"ACTOR", "NODE", "PID", "STATE", "PHASE"}};
  std::string errors;
  for (const v1::JobStatus& job : status.jobs()) {
    jobs.push_back({job.id(), job.name(), job.state(),
                    job.total_steps() > 0 ? absl::StrCat(job.step(), "/", job.total_steps()) : "0",
                    job.has_error()             ? v1::Error::Kind_Name(job.error().kind())
                    : job.waiting_for().empty() ? ""
                                                : "waits for " + job.waiting_for()});
    if (!detailed) continue;
    for (const v1::ActorStatus& actor : job.actors()) {
      actors.push_back({absl::StrCat(actor.role(), "/", actor.rank()), actor.node(),
                        absl::StrCat(actor.pid()), actor.state(), actor.phase()});
    }
    if (job.has_error()) errors += "\n" + RenderError(job.error());
  }
  return Printable(
      absl::StrCat(nodes.size() > 1 ? RenderTable(nodes) : "No agent has joined.\n", "\n",
                   jobs.size() > 1 ? RenderTable(jobs) : "No job has been submitted.\n",
                   actors.size() > 1 ? "\n" + RenderTable(actors) : "", errors));
}

std::string RenderStep(const v1::StepReport& report, std::span<const double> history) {
  const std::string total = absl::StrCat(report.total_steps());
  std::string line = absl::StrFormat("step %*d/%s", total.size(), report.step(), total);
  for (const v1::StepReport::Figure& figure : report.figures()) {
    absl::StrAppendFormat(&line, "  %s %.*f", figure.name(), std::abs(figure.value()) < 10 ? 3 : 0,
                          figure.value());
    if (!history.empty()) absl::StrAppend(&line, " ", Sparkline(std::exchange(history, {})));
  }
  return absl::StrCat(line, "  ",
                      absl::FormatDuration(absl::Seconds(std::ceil(report.seconds_left()))),
                      report.seconds_left() > 0 ? "" : "s", " left");
}

}  // namespace rankherd
