#include "batch/scan_plan.h"

#include <algorithm>

namespace rankherd {
namespace {

struct Scanned {
  int index;
  int64_t length;
  // The rows of the history before the segment, and then those of its tokens.
  std::vector<int64_t> rows;
  // This is the index among the segments without a parent, or else the parent's own index.
  int64_t source;
};

// Adds the chunk of `segment` that starts at its token `first`.
void AddChunk(const Scanned& segment, int64_t first, ScanPlan& plan) {
  for (int64_t i = first; i < first + plan.history + plan.chunk_tokens; ++i)
    plan.rows.push_back(segment.rows[std::min(i, std::ssize(segment.rows) - 1)]);
  for (int64_t token = first; token < first + plan.chunk_tokens; ++token) {
    if (token < segment.length)
      plan.places[segment.rows[plan.history + token]] = std::ssize(plan.is_token);
    plan.is_token.push_back(token < segment.length ? 1 : 0);
  }
}

void AddWave(std::vector<Scanned>& segments, ScanPlan& plan) {
  if (segments.empty()) return;
  std::ranges::stable_sort(segments, std::greater(), &Scanned::length);
  ScanPlan::Wave wave;
  for (const Scanned& segment : segments) wave.sources.push_back(segment.source);
  for (int64_t first = 0; first < segments.front().length; first += plan.chunk_tokens) {
    int64_t& count = wave.steps.emplace_back(0);
    for (; count < std::ssize(segments) && first < segments[count].length; ++count)
      AddChunk(segments[count], first, plan);
  }
  plan.waves.push_back(std::move(wave));
}

}  // namespace

ScanPlan PlanScan(std::span<const ScanSegment> segments, std::span<const int64_t> token_rows,
                  int64_t rows, int64_t chunk_tokens, int64_t history) {
  std::vector<Scanned> roots;
  std::vector<Scanned> children;
  // For a segment without a parent, this is its index in `roots`.
  std::vector<int64_t> root_of(segments.size());
  for (int index = 0; index < std::ssize(segments); ++index) {
    const auto [length, parent] = segments[index];
    Scanned own = {index, length, {}, parent < 0 ? std::ssize(roots) : parent};
    for (int64_t i = 0; i < history; ++i) {
      own.rows.push_back(parent < 0 ? rows + own.source * history + i
                                    : roots[root_of[parent]].rows.end()[i - history]);
    }
    own.rows.insert(own.rows.end(), token_rows.begin(), token_rows.begin() + length);
    token_rows = token_rows.subspan(length);
    root_of[index] = std::ssize(roots);
    (parent < 0 ? roots : children).push_back(std::move(own));
  }

  ScanPlan plan = {chunk_tokens, history};
  plan.places.resize(rows);
  AddWave(roots, plan);
  for (int64_t sorted = 0; sorted < std::ssize(roots); ++sorted) {
    const Scanned& root = roots[sorted];
    root_of[root.index] = sorted;
    plan.last_rows.insert(plan.last_rows.end(), root.rows.end() - history, root.rows.end());
  }
  for (Scanned& child : children) child.source = root_of[child.source];
  AddWave(children, plan);
  return plan;
}

}  // namespace rankherd
