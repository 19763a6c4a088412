// Series accumulates statistics of some values. If no value has been added, all but the sum are
// NaN.
#pragma once

#include <cmath>

namespace rankherd {

class Series {
 public:
  void Add(double value) {
    sum_ += value;
    squares_ += value * value;
    ++count_;
    max_ = std::fmax(max_, value);
    min_ = std::fmin(min_, value);
  }

  double sum() const { return sum_; }
  double mean() const { return sum_ / count_; }
  double variance() const { return (squares_ - sum_ * mean()) / (count_ - 1); }
  double max() const { return max_; }
  double min() const { return min_; }

 private:
  double sum_ = 0;
  double squares_ = 0;
  double count_ = 0;
  double max_ = NAN;
  double min_ = NAN;
};

}  // namespace rankherd
