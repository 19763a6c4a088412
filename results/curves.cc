#include "results/curves.h"

#include <algorithm>

namespace rankherd {
namespace {

constexpr int kMaxCurvePoints = 10000;
// A metric stands at about the same place in each line, so it is first looked for from this many
// bytes before its last place.
constexpr size_t kPlaceSlack = 128;

class CurveReader {
 public:
  CurveReader(const std::string& metric, int stride)
      : key_(ResultJson(metric).dump() + ":"), stride_(stride) {}

  void Read(const StepFile::Line& line) {
    std::string_view text = TextAfter(line.text.substr(std::min(place_, line.text.size())), key_);
    if (text.empty() && place_ > 0) text = TextAfter(line.text, key_);
    const std::optional<double> value = NumberAt(text);
    if (!value) return;
    const size_t place = line.text.size() - text.size() - key_.size();
    place_ = place - std::min(place, kPlaceSlack);
    if (BucketOf(line.step) != BucketOf(step_)) EndPoint();
    step_ = line.step;
    sum_ += *value;
    ++count_;
  }

  ResultJson Finish() {
    EndPoint();
    return std::move(points_);
  }

 private:
  // Step 0, which is before the training, has a bucket of its own.
  int64_t BucketOf(int64_t step) const { return (step + stride_ - 1) / stride_; }

  void EndPoint() {
    if (count_ > 0 && std::ssize(points_) <= kMaxCurvePoints + 1)
      points_.push_back({step_, sum_ / count_});
    sum_ = count_ = 0;
  }

  std::string key_;
  int stride_;
  size_t place_ = 0;
  int step_ = 0;
  double sum_ = 0;
  double count_ = 0;
  ResultJson points_ = ResultJson::array();
};

}  // namespace

ResultJson CurvesOf(const fs::path& run, const std::vector<std::string>& metrics, int stride) {
  const StepFile file(run, "metrics.jsonl");
  stride = std::max(stride, (file.LastStep().value_or(0) - 1) / kMaxCurvePoints + 1);
  std::vector<CurveReader> readers;
  readers.reserve(metrics.size());
  for (const std::string& metric : metrics) readers.emplace_back(metric, stride);
  file.ForEach(0, [&](const StepFile::Line& line) {
    for (CurveReader& reader : readers) reader.Read(line);
    return true;
  });
  ResultJson curves = ResultJson::object();
  for (size_t i = 0; i < metrics.size(); ++i) curves[metrics[i]] = readers[i].Finish();
  return curves;
}

}  // namespace rankherd
