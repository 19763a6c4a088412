#include "batch/decode_scheduler.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "common/math.h"

namespace rankherd {

int64_t DecodeScheduler::Limits::PagesFor(int64_t tokens) const {
  return DivideUp(tokens, page_tokens);
}

// A response's last token is never fed back into the model, so it needs no room in the cache.
int64_t DecodeScheduler::Limits::PagesForGroup(int64_t prompt_tokens, int64_t samples,
                                               int64_t new_tokens) const {
  return PagesFor(prompt_tokens) + std::min(samples, rows) * PagesFor(new_tokens - 1);
}

struct DecodeScheduler::Plan {
  struct Computed {
    Output place;
    // The token's index in the pass's outputs, or -1 if nobody has asked for its logits.
    int64_t output = -1;
  };

  // Records that the latest span computes the last token of `table`, at `offset` in the span.
  void Compute(const BlockTable& table, int64_t offset) {
    computed[{table.back().page, table.back().tokens}] = {{pass.spans.size() - 1, offset}};
  }

  Computed* FindLastOf(const BlockTable& table) {
    const auto found = computed.find({table.back().page, table.back().tokens});
    return found == computed.end() ? nullptr : &found->second;
  }

  Pass pass;
  int64_t prefill_tokens = 0;
  int64_t context_tokens = 0;
  // The tokens of the pass, by their place in the cache.
  absl::flat_hash_map<std::pair<int32_t, int32_t>, Computed> computed;
};

CacheKey DecodeScheduler::Entry::NextKey() const {
  return cached < std::ssize(*prompt) ? (*prompt)[cached] : response[cached - prompt->size()];
}

void DecodeScheduler::Add(int64_t id, std::shared_ptr<const std::vector<CacheKey>> prompt,
                          int64_t max_length) {
  sequences_.emplace(id, Entry{std::move(prompt), max_length});
  may_admit_ = true;
}

void DecodeScheduler::Remove(int64_t id) {
  pool_.Release(sequences_.at(id).table);
  sequences_.erase(id);
  may_admit_ = true;
}

void DecodeScheduler::Extend(int64_t id, CacheKey sampled) {
  Entry& entry = sequences_.at(id);
  if (!std::exchange(entry.is_ahead, false)) return entry.response.push_back(sampled);
  entry.response.back() = sampled;
  pool_.Rekey(entry.table, sampled);
}

void DecodeScheduler::Invalidate() {
  for (auto& [id, entry] : sequences_) Suspend(entry);
  pool_.Clear();
}

int64_t DecodeScheduler::CachedPromptTokens(int64_t id) const {
  const Entry& entry = sequences_.at(id);
  return std::max<int64_t>(0, std::ssize(*entry.prompt) - entry.computed_prompt_tokens);
}

int64_t DecodeScheduler::waiting() const {
  return std::ranges::count_if(sequences_, [](const auto& one) { return !one.second.running; });
}

DecodeScheduler::Entries::iterator DecodeScheduler::FirstWaiting() {
  return std::ranges::find_if(sequences_, [](const auto& one) { return !one.second.running; });
}

void DecodeScheduler::Suspend(Entry& entry) {
  pool_.Release(entry.table);
  entry.cached = 0;
  entry.running = false;
}

void DecodeScheduler::FollowCache(Entry& entry) {
  while (entry.cached < entry.length() && pool_.Follow(entry.table, entry.NextKey()))
    ++entry.cached;
}

bool DecodeScheduler::MayNeedPage(const Entry& entry) const {
  const int64_t own = pool_.SharesLastPage(entry.table) ? 0 : pool_.SpaceAtEnd(entry.table);
  return entry.cached + own < entry.max_length;
}

DecodeScheduler::Pass DecodeScheduler::Schedule() {
  Plan plan;
  may_admit_ = !AdvanceRunning(plan);
  if (!may_admit_) Admit(plan);
  const size_t running = std::distance(sequences_.begin(), FirstWaiting());
  only_decodes_ = plan.prefill_tokens == 0 && plan.pass.draws.size() == running &&
                  plan.pass.outputs.size() == running;
  return std::move(plan.pass);
}

std::optional<DecodeScheduler::Pass> DecodeScheduler::ScheduleAhead() {
  const auto running = std::ranges::subrange(sequences_.begin(), FirstWaiting());
  if (!only_decodes_ || running.empty() || (may_admit_ && running.end() != sequences_.end()))
    return std::nullopt;
  int64_t pages = 0;
  for (const auto& [id, entry] : running) {
    if (entry.cached == entry.max_length) return std::nullopt;
    pages += pool_.SpaceAtEnd(entry.table) == 0 ? 1 : 0;
  }
  if (pages > pool_.available()) return std::nullopt;
  Plan plan;
  for (auto& [id, entry] : running) {
    // This bit sets the stand-ins apart from token ids, and from the keys of image tokens.
    entry.response.push_back(CacheKey{1} << 62 | ++stand_ins_);
    entry.is_ahead = true;
    Advance(id, entry, plan);
  }
  return std::move(plan.pass);
}

bool DecodeScheduler::AdvanceRunning(Plan& plan) {
  const int64_t before = preemptions_;
  for (auto next = sequences_.begin(), end = FirstWaiting(); next != end;) {
    if (Advance(next->first, next->second, plan) != Progress::kNoPage) {
      ++next;
      continue;
    }
    ++preemptions_;
    if (next == sequences_.begin() && std::next(next) == end) {
      // This sequence holds every page, because it has followed others through many pages that it
      // uses only in part. It will fit once it is computed on its own.
      Invalidate();
      return true;
    }
    Suspend((--end)->second);
  }
  return preemptions_ == before;
}

void DecodeScheduler::Admit(Plan& plan) {
  auto next = FirstWaiting();
  if (next == sequences_.end()) return;
  int64_t rows = std::distance(sequences_.begin(), next);
  // One page stays free for each running sequence that may need another. Without this headroom, a
  // newly admitted sequence would soon be preempted.
  int64_t headroom = std::count_if(sequences_.begin(), next,
                                   [&](const auto& one) { return MayNeedPage(one.second); });
  for (; next != sequences_.end() && rows < limits_.rows; ++next, ++rows) {
    auto& [id, entry] = *next;
    FollowCache(entry);
    const int64_t missing = entry.length() - entry.cached - pool_.SpaceAtEnd(entry.table);
    const int64_t pages = limits_.PagesFor(std::max<int64_t>(0, missing));
    if (rows == 0 && pages > pool_.available()) {
      Invalidate();  // The pages that it shares leave too little room for the rest of it.
    } else if (rows > 0 && pages + headroom + (MayNeedPage(entry) ? 1 : 0) > pool_.available()) {
      return Suspend(entry);
    }
    if (Advance(id, entry, plan) != Progress::kMade) return Suspend(entry);
    entry.running = true;
    headroom += MayNeedPage(entry) ? 1 : 0;
  }
}

DecodeScheduler::Progress DecodeScheduler::Advance(int64_t id, Entry& entry, Plan& plan) {
  FollowCache(entry);
  int64_t count = entry.length() - entry.cached;
  if (count > 0) {
    const bool is_prefill = count > 1;
    if (is_prefill) {
      count = std::min(count, limits_.prefill_tokens - plan.prefill_tokens);
      if (count == 0 ||
          (plan.context_tokens > 0 && plan.context_tokens + entry.cached > limits_.context_tokens))
        return Progress::kOverBudget;
    }
    count =
        std::min(count, pool_.SpaceAtEnd(entry.table) + pool_.available() * limits_.page_tokens);
    if (count == 0) return Progress::kNoPage;
    if (is_prefill) {
      plan.prefill_tokens += count;
      plan.context_tokens += entry.cached;
    }
    entry.computed_prompt_tokens +=
        std::clamp<int64_t>(std::ssize(*entry.prompt) - entry.cached, 0, count);
    plan.pass.spans.push_back({id, entry.cached, count});
    for (int64_t offset = 0; offset < count; ++offset, ++entry.cached) {
      pool_.Append(entry.table, entry.NextKey());
      plan.Compute(entry.table, offset);
    }
    if (entry.cached < entry.length()) return Progress::kMade;
  } else if (plan.FindLastOf(entry.table) == nullptr) {
    // The cache has the last token's keys and values but not its logits, so it is computed again.
    plan.pass.spans.push_back({id, entry.cached - 1, 1});
    plan.Compute(entry.table, 0);
  }

  Plan::Computed& last = *plan.FindLastOf(entry.table);
  if (last.output < 0) {
    last.output = std::ssize(plan.pass.outputs);
    plan.pass.outputs.push_back(last.place);
  }
  plan.pass.draws.push_back({id, last.output});
  return Progress::kMade;
}

}  // namespace rankherd
