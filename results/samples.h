// This file finds samples in a run's samples.jsonl or validation.jsonl.
#pragma once

#include <vector>

#include "results/step_file.h"

namespace rankherd {

inline constexpr int kMaxSamplesSkipped = 100000;
inline constexpr int kMaxSamplesAtOnce = 200;

struct SampleQuery {
  enum class Order : uint8_t { kFile, kBest, kWorst };

  const char* file() const { return validation ? "validation.jsonl" : "samples.jsonl"; }

  bool validation = false;
  std::optional<int> step;
  std::optional<int> row;
  std::optional<std::string> source;
  std::optional<double> min_reward;
  std::optional<double> max_reward;
  // A sample without a reward counts as the worst.
  Order order = Order::kFile;
  int skip = 0;
  int limit = 20;
};

struct FoundSamples {
  // The number of samples that pass the filters.
  int64_t total = 0;
  // These have no lists of tokens, and a very long text is cut short.
  std::vector<ResultJson> samples;
};

FoundSamples FindSamples(const fs::path& run, const SampleQuery& query);

}  // namespace rankherd
