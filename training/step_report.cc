#include "training/step_report.h"

#include <algorithm>

#include "common/text.h"

namespace rankherd {

void AddFigure(Figures& figures, std::string_view name, double value) {
  v1::StepReport::Figure& figure = *figures.Add();
  figure.set_name(ValidUtf8(name));
  figure.set_value(value);
}

void ShowFirstMetrics(const Metrics& metrics, v1::StepReport& report) {
  constexpr int kMaxFigures = 3;
  constexpr int kMaxCurves = 12;
  for (const auto& [name, value] : metrics.items()) {
    if (name == "step" || !value.is_number()) continue;
    if (report.figures_size() < kMaxFigures) AddFigure(*report.mutable_figures(), name, value);
    if (report.curves_size() < kMaxCurves) AddFigure(*report.mutable_curves(), name, value);
  }
}

void EtaEstimator::Stamp(int step, int total_steps, absl::Duration taken, v1::StepReport& report) {
  const double seconds = absl::ToDoubleSeconds(taken);
  // The estimate is an exponential moving average, because step times drift as responses change in
  // length.
  seconds_ = seconds_ == 0 ? seconds : 0.7 * seconds_ + 0.3 * seconds;
  report.set_step(step);
  report.set_total_steps(total_steps);
  report.set_seconds_left(seconds_ * std::max(0, total_steps - step));
}

}  // namespace rankherd
