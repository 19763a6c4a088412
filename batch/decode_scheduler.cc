#include "batch/decode_scheduler.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace rankherd {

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
  // A prefill leaves this many window pages for the other running sequences.
  int64_t window_headroom = 0;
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
  Suspend(sequences_.at(id));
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
  windows_.slots().Clear();
  states_.slots().Clear();
}

void DecodeScheduler::Reserve(const CacheSize& size) {
  pool_.Reserve(size.pages);
  windows_.slots().Reserve(size.window_pages);
  states_.slots().Reserve(size.states);
}

CacheSize DecodeScheduler::size() const {
  return {pool_.size(), windows_.slots().size(), states_.slots().size()};
}

CacheSize DecodeScheduler::available() const {
  return {pool_.available(), windows_.slots().available(), states_.slots().available()};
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
  windows_.Release(entry.window);
  states_.Release(entry.state);
  entry.cached = 0;
  entry.running = false;
}

int64_t DecodeScheduler::FollowCache(Entry& entry, Plan& plan) {
  const bool keeps_all = !has_window() && !has_states();
  const int64_t start = entry.cached;
  int64_t resumable = start;
  std::optional<int32_t> state;
  // This counts the consecutive tokens up to here that the windowed layers have.
  int64_t in_window = windows_.history();
  while (entry.cached < entry.length() && pool_.Follow(entry.table, entry.NextKey())) {
    ++entry.cached;
    if (keeps_all) continue;
    const TreePlace place = pool_.PlaceOf(entry.table.back());
    if (has_window()) in_window = windows_.Has(place) ? in_window + 1 : 0;
    const std::optional<int32_t> found = states_.slots().Find(place);
    // A sequence needs the logits of its last token, and the cache has none.
    const bool lacks_logits =
        entry.cached == entry.length() && plan.FindLastOf(entry.table) == nullptr;
    if (in_window < windows_.history() || (has_states() && !found) || lacks_logits) continue;
    resumable = entry.cached;
    state = found;
  }
  if (keeps_all) return 0;
  const int64_t matched = std::exchange(entry.cached, resumable) - resumable;
  pool_.Truncate(entry.table, matched);
  if (has_window() && resumable > start) windows_.Adopt(pool_, entry.table, entry.window);
  if (state) states_.Adopt(*state, entry.state);
  return matched;
}

// A recurrent state is kept only at the end of a span. Two places deserve one. A later sample of
// the same prompt needs the state before the prompt's last token, from which it gets the logits.
// And where this sequence leaves a cached one, as after a system prompt, others are likely to.
int64_t DecodeScheduler::NextStop(const Entry& entry, int64_t matched) const {
  int64_t stop = entry.length();
  if (!has_states()) return stop;
  if (matched >= limits_.page_tokens) stop = entry.cached + matched;
  const int64_t before_last = std::ssize(*entry.prompt) - 1;
  return before_last > entry.cached ? std::min(stop, before_last) : stop;
}

void DecodeScheduler::BeginPass() {
  states_.BeginPass();
  for (auto next = sequences_.begin(); has_window() && next != sequences_.end(); ++next)
    windows_.Slide(next->second.window);
}

bool DecodeScheduler::MayNeedPage(const Entry& entry) const {
  const int64_t own = pool_.SharesLastPage(entry.table) ? 0 : pool_.SpaceAtEnd(entry.table);
  return entry.cached + own < entry.max_length;
}

DecodeScheduler::Pass DecodeScheduler::Schedule() {
  BeginPass();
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
  if (pages > pool_.available() || (has_window() && pages > windows_.slots().available()))
    return std::nullopt;
  BeginPass();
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
  auto end = FirstWaiting();
  plan.window_headroom = std::distance(sequences_.begin(), end) - 1;
  for (auto next = sequences_.begin(); next != end;) {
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
    FollowCache(entry, plan);
    const int64_t missing = entry.length() - entry.cached - pool_.SpaceAtEnd(entry.table);
    const int64_t pages = limits_.PagesFor(std::max<int64_t>(0, missing));
    const int64_t spare = headroom + (MayNeedPage(entry) ? 1 : 0);
    const auto fits = [&](int64_t beside) {
      return pages + beside <= pool_.available() &&
             (!has_window() ||
              std::min(pages, limits_.PagesToSlide()) + beside <= windows_.slots().available());
    };
    if (rows == 0 && !fits(0)) {
      Invalidate();  // The pages that it shares leave too little room for the rest of it.
    } else if (rows > 0 && !fits(spare)) {
      return Suspend(entry);
    }
    plan.window_headroom = headroom;
    if (Advance(id, entry, plan) != Progress::kMade) return Suspend(entry);
    entry.running = true;
    headroom += MayNeedPage(entry) ? 1 : 0;
  }
}

bool DecodeScheduler::AddSpan(int64_t id, Entry& entry, int64_t count, int64_t matched,
                              Plan& plan) {
  const auto has_room = [&](int64_t offset) {
    if (pool_.SpaceAtEnd(entry.table) > 0) return true;
    return (offset < matched || pool_.available() > 0) &&
           (!has_window() ||
            windows_.slots().available() > (offset == 0 ? 0 : plan.window_headroom));
  };
  if (!has_room(0)) return false;
  Span& span = plan.pass.spans.emplace_back(id, entry.cached, 0);
  for (; span.count < count && has_room(span.count); ++span.count, ++entry.cached) {
    if (span.count < matched) {
      span.reused += pool_.Follow(entry.table, entry.NextKey()) ? 1 : 0;
    } else {
      pool_.Append(entry.table, entry.NextKey());
    }
    if (has_window() && !windows_.Extend(pool_.PlaceOf(entry.table.back()), entry.window))
      span.reused_in_window.push_back(span.count);
    plan.Compute(entry.table, span.count);
  }
  if (!has_states()) return true;
  const bool keep = span.count == count && entry.cached < entry.length();
  if (const auto fork = states_.Advance(pool_.PlaceOf(entry.table.back()), keep, entry.state))
    plan.pass.forks.push_back(*fork);
  span.state = entry.state.value_or(0);
  return true;
}

DecodeScheduler::Progress DecodeScheduler::Advance(int64_t id, Entry& entry, Plan& plan) {
  const int64_t matched = FollowCache(entry, plan);
  if (entry.cached < entry.length()) {
    if (states_.IsPending(entry.state)) return Progress::kMade;
    int64_t count = NextStop(entry, matched) - entry.cached;
    const bool is_prefill = count > 1;
    if (is_prefill) {
      count = std::min(count, limits_.prefill_tokens - plan.prefill_tokens);
      if (count == 0 ||
          (plan.context_tokens > 0 && plan.context_tokens + entry.cached > limits_.context_tokens))
        return Progress::kOverBudget;
    }
    if (!AddSpan(id, entry, count, matched, plan)) return Progress::kNoPage;
    const Span& span = plan.pass.spans.back();
    if (is_prefill) {
      plan.prefill_tokens += span.count;
      plan.context_tokens += span.first;
    }
    entry.computed_prompt_tokens +=
        std::clamp<int64_t>(std::ssize(*entry.prompt) - span.first, 0, span.count);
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
