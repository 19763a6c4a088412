#include "training/roles/routing_log.h"

#include <algorithm>
#include <tuple>

#include "rankherd/progress.h"
#include "training/roles/sampler_gap.h"

namespace rankherd {
namespace {

// The key does not depend on where the prefix ends, since an episode's sequence has all turns after
// its prefix, and the request of its last turn has the earlier ones in its prompt.
uint64_t KeyOfSample(const Prefix& prefix, std::span<const int32_t> rest) {
  std::vector<int32_t> tokens = prefix.tokens;
  tokens.insert(tokens.end(), rest.begin(), rest.end());
  return SamplerGap::KeyOfPrompt(tokens, prefix.images);
}

}  // namespace

void RoutingLog::Add(const Prefix& prompt, std::span<const wire::Completion* const> samples) {
  const size_t prompt_bytes = prompt.tokens.size() * token_bytes_;
  const auto shared =
      std::make_shared<const std::string>(samples.front()->routing().substr(0, prompt_bytes));
  for (const wire::Completion* sample : samples) {
    const std::string& routing = sample->routing();
    const size_t bytes = (sample->tokens_size() - 1) * token_bytes_;
    if (sample->tokens().empty() || routing.size() < bytes || shared->size() < prompt_bytes)
      continue;
    const uint64_t key = KeyOfSample(prompt, sample->tokens());
    const absl::MutexLock lock(mutex_);
    const Entry entry = {step_, shared,
                         std::make_shared<const std::string>(routing, routing.size() - bytes)};
    // Equal samples of one step may end in any order, which must not decide whose routing counts.
    Entry& known = entries_.try_emplace(key, entry).first->second;
    if (std::tie(known.step, *known.prompt, *known.response) <
        std::tie(entry.step, *entry.prompt, *entry.response))
      known = entry;
  }
}

RoutingLog::Found RoutingLog::Find(std::span<const Sequence> sequences) {
  Found found = {token_bytes_};
  for (const Sequence& sequence : sequences) {
    ReportProgress();
    const uint64_t key = KeyOfSample(*sequence.prefix, sequence.tokens);
    SequenceRouting& routing = found.sequences.emplace_back();
    const absl::MutexLock lock(mutex_);
    ++sought_;
    const auto entry = entries_.find(key);
    if (entry == entries_.end()) continue;
    ++found_;
    routing = {*found.owners.emplace_back(entry->second.prompt),
               *found.owners.emplace_back(entry->second.response)};
  }
  return found;
}

void RoutingLog::BeginStep(int step) {
  const absl::MutexLock lock(mutex_);
  step_ = step;
  sought_ = found_ = 0;
  // A sample may end just before the step for which it was requested begins.
  const int oldest = staleness_ == 0 ? step : step - staleness_ - 1;
  std::erase_if(entries_, [&](const auto& entry) { return entry.second.step < oldest; });
}

double RoutingLog::ReplayedShare() {
  const absl::MutexLock lock(mutex_);
  return static_cast<double>(found_) / static_cast<double>(std::max<int64_t>(1, sought_));
}

}  // namespace rankherd
