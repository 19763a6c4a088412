#include "controller/core/history.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/text.h"

namespace rankherd {
namespace {

constexpr size_t kMaxNotes = 1000;
constexpr int kMaxCurves = 12;
constexpr int kMaxCurvePoints = 400;
constexpr int kMaxTimelines = 8;
constexpr int kMaxSpans = 32;
constexpr int kMaxSamples = 8;
constexpr int kMaxSampleParts = 32;
constexpr size_t kMaxNameBytes = 100;
constexpr size_t kMaxTextBytes = 4000;

void HalveCurve(v1::Curve& curve) {
  const int half = curve.values_size() / 2;
  for (int i = 0; i < half; ++i) {
    curve.set_steps(i, curve.steps(2 * i + 1));
    curve.set_values(i, std::midpoint(curve.values(2 * i), curve.values(2 * i + 1)));
  }
  curve.mutable_steps()->Truncate(half);
  curve.mutable_values()->Truncate(half);
  curve.set_stride(2 * curve.stride());
}

void ExtendCurve(v1::Curve& curve, int step, double value) {
  curve.set_latest(value);
  if (curve.values().empty() || curve.in_last() == curve.stride()) {
    if (curve.values_size() == kMaxCurvePoints) HalveCurve(curve);
    curve.add_steps(step);
    curve.add_values(value);
    curve.set_in_last(1);
    return;
  }
  const int last = curve.values_size() - 1;
  curve.set_in_last(curve.in_last() + 1);
  curve.set_steps(last, step);
  curve.set_values(last, std::lerp(curve.values(last), value, 1.0 / curve.in_last()));
}

void AddCurves(v1::History& history, const v1::StepReport& report) {
  auto& curves = *history.mutable_curves();
  for (const v1::StepReport::Figure& figure : report.curves()) {
    const std::string name = Clipped(figure.name(), kMaxNameBytes);
    auto curve = std::ranges::find(curves, name, &v1::Curve::name);
    if (curve == curves.end()) {
      if (curves.size() == kMaxCurves) continue;
      curves.Add()->set_name(name);
      curve = std::prev(curves.end());
      curve->set_stride(1);
    }
    if (std::isfinite(figure.value())) ExtendCurve(*curve, report.step(), figure.value());
  }
}

void AddSamples(v1::History& history, const v1::StepReport& report) {
  if (report.samples().empty()) return;
  history.clear_samples();
  history.set_step_of_samples(report.step());
  for (int i = 0; i < std::min(report.samples_size(), kMaxSamples); ++i) {
    v1::StepReport::Sample& sample = *history.add_samples();
    sample.set_prompt(Clipped(report.samples(i).prompt(), kMaxTextBytes));
    sample.set_response(Clipped(report.samples(i).response(), kMaxTextBytes));
    if (report.samples(i).has_reward()) sample.set_reward(report.samples(i).reward());
    // The parts share twice the room of one text.
    const int parts = std::min(report.samples(i).parts_size(), kMaxSampleParts);
    for (int part = 0; part < parts; ++part) {
      v1::StepReport::Sample::Part& kept = *sample.add_parts() = report.samples(i).parts(part);
      kept.set_text(Clipped(kept.text(), 2 * kMaxTextBytes / std::max(2, parts)));
    }
  }
}

void AddTimeline(v1::History& history, const v1::StepReport& brief, const v1::StepReport& report) {
  if (history.steps_size() == kMaxTimelines) history.mutable_steps()->DeleteSubrange(0, 1);
  v1::StepReport& kept = *history.add_steps() = brief;
  for (int i = 0; i < std::min(report.timeline_size(), kMaxSpans); ++i) {
    v1::StepReport::Span& span = *kept.add_timeline() = report.timeline(i);
    span.set_phase(Clipped(span.phase(), kMaxNameBytes));
  }
}

}  // namespace

void AddNote(JobRecord& job, const wire::Note& note) {
  wire::Note& kept = job.notes.emplace_back();
  if (note.has_step()) {
    const v1::StepReport& report = note.step();
    v1::StepReport& brief = *kept.mutable_step();
    brief.set_step(job.finished_steps = report.step());
    brief.set_total_steps(job.total_steps = report.total_steps());
    brief.set_seconds_left(report.seconds_left());
    *brief.mutable_figures() = report.figures();
    AddCurves(job.history, report);
    AddSamples(job.history, report);
    AddTimeline(job.history, brief, report);
  } else {
    kept = note;
  }
  if (job.notes.size() > kMaxNotes) {
    job.notes.pop_front();
    ++job.dropped_notes;
  }
}

void AddNote(JobRecord& job, std::string_view text) {
  wire::Note note;
  note.set_text(text);
  AddNote(job, note);
}

void CutHistoryBackTo(JobRecord& job, int step) {
  job.finished_steps = step;
  for (v1::Curve& curve : *job.history.mutable_curves()) {
    const auto kept =
        static_cast<int>(std::ranges::upper_bound(curve.steps(), step) - curve.steps().begin());
    if (kept < curve.steps_size()) curve.set_in_last(curve.stride());
    curve.mutable_steps()->Truncate(kept);
    curve.mutable_values()->Truncate(kept);
  }
  auto& timelines = *job.history.mutable_steps();
  while (!timelines.empty() && timelines.rbegin()->step() > step) timelines.RemoveLast();
}

}  // namespace rankherd
