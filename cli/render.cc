#include "cli/render.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "cli/render_error.h"
#include "cli/table.h"
#include "common/actor_names.h"
#include "common/text.h"

namespace rankherd {
namespace {

// Returns a few words on what is notable about a job: its error, its wait, a suspect rank or
// stragglers.
std::string Remark(const v1::JobStatus& job) {
  if (job.has_error()) return v1::Error::Kind_Name(job.error().kind());
  if (!job.waiting_for().empty()) return "waits for " + job.waiting_for();
  const auto is_suspect = [](const v1::ActorStatus& actor) {
    return actor.state() == "SUSPECT" && !actor.detail().empty();
  };
  if (const auto suspect = std::ranges::find_if(job.actors(), is_suspect);
      suspect != job.actors().end()) {
    return absl::StrCat("suspect: ", LabelOf(*suspect), " ", suspect->detail());
  }
  if (job.stragglers().empty()) return "";
  std::vector<v1::ActorRef> slow;
  double seconds = 0;
  for (const v1::Straggler& straggler : job.stragglers()) {
    slow.push_back(straggler.actor());
    seconds = std::max(seconds, straggler.held_up_seconds());
  }
  return absl::StrCat("slow: ", ListActorsAndNodes(slow), " held the others up for ",
                      Rounded(absl::Seconds(seconds)), " in the last minute");
}

std::string RemarkWithSettings(const v1::JobStatus& job) {
  constexpr size_t kMaxSettingsBytes = 200;
  const std::map<std::string, std::string> settings(job.differing_settings().begin(),
                                                    job.differing_settings().end());
  const std::string remark = Remark(job);
  return absl::StrCat(
      remark, remark.empty() || settings.empty() ? "" : "; ",
      Clipped(absl::StrJoin(settings, " ", absl::PairFormatter("=")), kMaxSettingsBytes));
}

std::string Usage(double used_bytes, double bytes) {
  return absl::StrFormat("%.1f/%.0f GiB", used_bytes / (1 << 30), bytes / (1 << 30));
}

std::vector<std::string> NodeRow(const v1::NodeStatus& node) {
  const v1::NodeLoad& load = node.load();
  const v1::GpuLoad& all = load.gpus();
  const std::map<std::string, std::string> labels(node.labels().begin(), node.labels().end());
  std::string remark = absl::StrJoin(labels, " ", absl::PairFormatter("="));
  for (const v1::NodeStatus::SetAside& slot : node.set_aside())
    absl::StrAppend(&remark, remark.empty() ? "" : "; ", "slot ", slot.slot(),
                    " is set aside: ", slot.reason());
  return {node.name(),
          node.state(),
          node.device(),
          absl::StrCat(node.slots()),
          absl::StrCat(node.free_slots()),
          node.has_load() ? absl::StrFormat("%.0f%%", 100 * load.cpu_utilization()) : "-",
          node.has_load() ? Usage(load.memory_used_bytes(), load.memory_bytes()) : "-",
          !load.has_gpus() ? "-"
                           : absl::StrFormat("%.0f%%, %s", 100 * all.utilization(),
                                             Usage(all.memory_used_bytes(), all.memory_bytes())),
          remark};
}

std::string Sparkline(std::span<const double> history) {
  static constexpr std::array kBars = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  constexpr size_t kWidth = 24;
  // The sparkline always covers the whole run, so in a long run each bar is the mean of several
  // steps.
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

std::string RenderStatus(const v1::ClusterStatus& status, bool detailed) {
  Table nodes = {{"NODE", "STATE", "DEVICE", "SLOTS", "FREE", "CPU", "MEMORY", "GPUS", ""}};
  for (const v1::NodeStatus& node : status.nodes()) nodes.push_back(NodeRow(node));
  Table jobs = {{"JOB", "NAME", "STATE", "STEP", "LATEST", "STARTED", "FOLDER", ""}};
  Table actors = {{"ACTOR", "NODE", "PID", "STATE", "PHASE", ""}};
  std::string stacks;
  std::string errors;
  for (const v1::JobStatus& job : status.jobs()) {
    jobs.push_back(
        {job.id(), job.name(), job.state(),
         job.total_steps() > 0 ? absl::StrCat(job.step(), "/", job.total_steps()) : "0",
         job.has_figure() ? absl::StrFormat("%s %.3g", job.figure_name(), job.figure()) : "-",
         job.has_started()
             ? absl::FormatTime("%b %d %H:%M", absl::FromUnixSeconds(job.started().seconds()),
                                absl::LocalTimeZone())
             : "-",
         job.run_folder().empty() ? "-" : job.run_folder(), RemarkWithSettings(job)});
    if (!detailed) continue;
    for (const v1::ActorStatus& actor : job.actors()) {
      actors.push_back({LabelOf(actor), actor.node(), absl::StrCat(actor.pid()), actor.state(),
                        actor.phase(), actor.detail()});
      if (!actor.stack().empty() && stacks.empty())
        stacks = absl::StrCat(
            "\n", LabelOf(actor), " stands still in:\n  ",
            absl::StrReplaceAll(absl::StripAsciiWhitespace(actor.stack()), {{"\n", "\n  "}}), "\n");
    }
    if (job.has_error()) errors += "\n" + RenderError(job.error(), job.id());
  }
  return Printable(
      absl::StrCat(status.has_warning() ? "warning: " + status.warning() + "\n\n" : "",
                   nodes.size() > 1 ? RenderTable(nodes) : "No agent has joined.\n", "\n",
                   jobs.size() > 1 ? RenderTable(jobs) : "No job has been submitted.\n",
                   actors.size() > 1 ? "\n" + RenderTable(actors) : "", stacks, errors));
}

std::string RenderStep(const v1::StepReport& report, std::span<const double> history) {
  const std::string total = absl::StrCat(report.total_steps());
  std::string line = absl::StrFormat("step %*d/%s", total.size(), report.step(), total);
  for (const v1::StepReport::Figure& figure : report.figures()) {
    const double size = std::abs(figure.value());
    // A KL of 0.0002 would otherwise be shown as 0.
    const int decimals = size >= 10 ? 0 : size >= 1e-5 && size < 1e-3 ? 5 : 3;
    absl::StrAppend(
        &line, "  ", OneLine(figure.name()), " ",
        std::isnan(figure.value()) ? "none" : absl::StrFormat("%.*f", decimals, figure.value()));
    if (!history.empty()) absl::StrAppend(&line, " ", Sparkline(std::exchange(history, {})));
  }
  return absl::StrCat(line, "  ",
                      absl::FormatDuration(absl::Seconds(std::ceil(report.seconds_left()))),
                      report.seconds_left() > 0 ? "" : "s", " left");
}

}  // namespace rankherd
