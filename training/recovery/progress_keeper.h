// ProgressKeeper keeps the tokens of one request's samples while they are being generated, so that
// the next driver can continue the samples after a fault.
#pragma once

#include <map>
#include <string>

#include "absl/time/time.h"
#include "training/recovery/kept_samples.h"

namespace rankherd {

// Use an instance on one thread at a time.
class ProgressKeeper {
 public:
  // Pieces are collected for this long before they are kept, which bounds both the rate of records
  // and the work that a fault costs.
  static constexpr absl::Duration kPeriod = absl::Milliseconds(500);

  // `kept` must outlive the keeper. `begun` is what the request continues.
  ProgressKeeper(KeptSamples& kept, int step, std::string key, const BegunSamples& begun,
                 absl::Time now);

  // `piece` has the next tokens of its sample, or the whole sample if that has ended.
  void Add(const wire::Completion& piece, bool has_ended, absl::Time now);

 private:
  void Collect(const wire::Completion& piece, bool has_ended);
  void Flush(absl::Time now);

  const KeptSamples& kept_;
  const int step_;
  const std::string key_;
  const int64_t launch_;
  // The number of tokens that each sample has, and the pieces that have not been kept yet.
  std::map<int, int> lengths_;
  std::map<int, wire::KeptResult::Piece> collected_;
  absl::Time flushed_;
};

}  // namespace rankherd
