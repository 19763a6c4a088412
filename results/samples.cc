#include "results/samples.h"

#include <algorithm>
#include <cmath>

#include "common/text.h"

namespace rankherd {
namespace {

constexpr size_t kMaxShownTextBytes = 128 << 10;
// A page of samples takes no further one once it has this many bytes.
constexpr size_t kFullPageBytes = 16 << 20;

void ClipTexts(ResultJson& value) {
  if (value.is_string()) value = Clipped(value.get_ref<const std::string&>(), kMaxShownTextBytes);
  if (!value.is_structured()) return;
  for (ResultJson& item : value) ClipTexts(item);
}

bool IsWithinRewards(std::optional<double> reward, const SampleQuery& query) {
  if (!reward) return !query.min_reward && !query.max_reward;
  return *reward >= query.min_reward.value_or(*reward) &&
         *reward <= query.max_reward.value_or(*reward);
}

double SortKeyOf(std::optional<double> reward, SampleQuery::Order order) {
  if (order == SampleQuery::Order::kFile) return 0;
  return (order == SampleQuery::Order::kBest ? -1 : 1) * reward.value_or(-HUGE_VAL);
}

}  // namespace

FoundSamples FindSamples(const fs::path& run, const SampleQuery& query) {
  const StepFile file(run, query.file());
  const std::string source = query.source ? ResultJson(*query.source).dump() : "";
  FoundSamples found;
  // This heap holds the sort keys and the offsets of the lines up to the end of the page.
  std::vector<std::pair<double, int64_t>> first;
  file.ForEach(query.step ? file.Find(*query.step) : 0, [&](const StepFile::Line& line) {
    if (query.step && line.step != *query.step) return line.step < *query.step;
    if (query.row && NumberAt(TextAfter(line.text, R"("row":)")) != *query.row) return true;
    if (query.source && !TextAfter(line.text, R"("source":)").starts_with(source)) return true;
    const std::optional<double> reward = NumberAt(TextAfter(line.text, R"("reward":)"));
    if (!IsWithinRewards(reward, query)) return true;
    ++found.total;
    first.emplace_back(SortKeyOf(reward, query.order), line.offset);
    std::ranges::push_heap(first);
    if (std::ssize(first) > query.skip + query.limit) {
      std::ranges::pop_heap(first);
      first.pop_back();
    }
    return true;
  });
  std::ranges::sort_heap(first);
  size_t bytes = 0;
  for (size_t i = query.skip; i < first.size() && bytes < kFullPageBytes; ++i) {
    ResultJson sample = ParseLine(file.LineFrom(first[i].second));
    if (sample.is_null()) continue;
    ClipTexts(sample);
    bytes += sample.dump().size();
    found.samples.push_back(std::move(sample));
  }
  return found;
}

}  // namespace rankherd
