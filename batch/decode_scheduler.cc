#include "batch/decode_scheduler.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "common/math.h"
#include "sharding/slice.h"

namespace rankherd {

int64_t DecodeScheduler::Limits::PagesFor(int64_t tokens) const {
  return DivideUp(tokens, page_tokens);
}

// A response's last token is never fed back into the model, so it needs no room in the cache.
int64_t DecodeScheduler::Limits::ResponsePages() const {
  return PagesFor(std::max<int64_t>(1, new_tokens - 1));
}

DecodeScheduler::CacheSize DecodeScheduler::SizeCache(std::vector<int64_t> prompt_lengths,
                                                      int64_t sequences, const Limits& limits) {
  std::ranges::sort(prompt_lengths, std::greater());
  // In the worst case, each running sequence has a different prompt, and these are the longest.
  prompt_lengths.resize(std::clamp<int64_t>(std::ssize(prompt_lengths), 1, limits.rows));
  int64_t enough = std::min(sequences, limits.rows) * limits.ResponsePages();
  for (const int64_t length : prompt_lengths) enough += limits.PagesFor(length);
  const int64_t pages = std::max(std::min(limits.pages, enough),
                                 limits.PagesFor(prompt_lengths.front()) + limits.ResponsePages());
  return {pages, pages < enough};
}

DecodeScheduler::DecodeScheduler(std::span<const int64_t> prompt_lengths,
                                 std::span<const int> prompt_of, Limits limits)
    : limits_(limits), unfinished_(std::ssize(prompt_of)) {
  for (const int64_t length : prompt_lengths) prompts_.push_back({length});
  for (int sequence = 0; sequence < unfinished_; ++sequence) {
    sequences_.push_back({prompt_of[sequence]});
    prompts_[prompt_of[sequence]].sequences.push_back(sequence);
    ++prompts_[prompt_of[sequence]].unfinished;
    waiting_.push_back(sequence);
  }
  std::vector<int64_t> in_use;
  for (const Prompt& prompt : prompts_) {
    if (prompt.unfinished > 0) in_use.push_back(prompt.length);
  }
  pages_ = SizeCache(std::move(in_use), unfinished_, limits).pages;
  free_.resize(pages_);
  std::iota(free_.rbegin(), free_.rend(), 0);
}

bool DecodeScheduler::MayGrow(int sequence) const {
  return std::ssize(sequences_[sequence].held.pages) < limits_.ResponsePages();
}

void DecodeScheduler::Hold(CachedTokens& held, int64_t tokens, int64_t room) {
  held.tokens = tokens;
  for (; std::ssize(held.pages) < limits_.PagesFor(room); free_.pop_back())
    held.pages.push_back(free_.back());
}

void DecodeScheduler::Release(CachedTokens& held) {
  free_.insert(free_.end(), held.pages.rbegin(), held.pages.rend());
  held = {};
}

bool DecodeScheduler::EvictIdlePrompt(int spared) {
  for (int prompt = static_cast<int>(prompts_.size()) - 1; prompt >= 0; --prompt) {
    if (prompt == spared || prompts_[prompt].running > 0 || OfPrompt(prompt).pages.empty())
      continue;
    Release(prompts_[prompt].held);
    return true;
  }
  return false;
}

DecodeScheduler::Prefill DecodeScheduler::Admit() {
  Prefill prefill;
  int64_t tokens = 0;
  // One page stays free for each running sequence that may still grow. Without this headroom, a
  // newly admitted sequence would soon be preempted.
  int64_t growing = std::ranges::count_if(running_, [&](int other) { return MayGrow(other); });
  for (; !waiting_.empty() && std::ssize(running_) < limits_.rows; waiting_.pop_front()) {
    const Sequence& next = sequences_[waiting_.front()];
    if (next.finished) continue;
    const Prompt& prompt = prompts_[next.prompt];
    const int64_t lost = std::max<int64_t>(0, next.drawn - 1);
    const bool adds_prompt = (prompt.held.pages.empty() || lost > 0) &&
                             std::ranges::count(prefill.prompts, next.prompt) == 0;
    const int64_t added = lost + (adds_prompt ? prompt.length : 0);
    if (tokens > 0 && added > 0 && tokens + added > limits_.prefill_tokens) break;
    const int64_t needed = limits_.PagesFor(prompt.length) - std::ssize(prompt.held.pages) +
                           limits_.PagesFor(lost + 1) + growing;
    while (running_.empty() && std::ssize(free_) < needed && EvictIdlePrompt(next.prompt)) continue;
    if (std::ssize(free_) < needed) break;

    tokens += added;
    if (adds_prompt) prefill.prompts.push_back(next.prompt);
    Join(waiting_.front(), prefill);
    growing += MayGrow(waiting_.front()) ? 1 : 0;
  }
  return prefill;
}

void DecodeScheduler::Join(int sequence, Prefill& prefill) {
  Sequence& joining = sequences_[sequence];
  Prompt& prompt = prompts_[joining.prompt];
  if (prompt.held.pages.empty() && joining.drawn == 0) {
    prefill.unstarted.insert(prefill.unstarted.end(), prompt.sequences.begin(),
                             prompt.sequences.end());
  }
  const int64_t lost = std::max<int64_t>(0, joining.drawn - 1);
  if (lost > 0) prefill.resumed.push_back(sequence);
  Hold(prompt.held, prompt.length, prompt.length);
  Hold(joining.held, lost, lost + 1);
  joining.running = true;
  ++prompt.running;
  running_.push_back(sequence);
}

void DecodeScheduler::Leave(int sequence) {
  Sequence& leaving = sequences_[sequence];
  Release(leaving.held);
  leaving.running = false;
  --prompts_[leaving.prompt].running;
  std::erase(running_, sequence);
}

std::vector<int> DecodeScheduler::Advance() {
  for (size_t row = 0; row < running_.size();) {
    Sequence& sequence = sequences_[running_[row]];
    if (limits_.PagesFor(sequence.drawn) - std::ssize(sequence.held.pages) <= std::ssize(free_)) {
      Hold(sequence.held, sequence.drawn, sequence.drawn);
      ++row;
    } else if (!EvictIdlePrompt(/*spared=*/-1)) {
      waiting_.push_front(running_.back());
      Leave(running_.back());
      ++preemptions_;
    }
  }
  return running_;
}

void DecodeScheduler::CountToken(int sequence, bool is_last) {
  Sequence& counted = sequences_[sequence];
  ++counted.drawn;
  if (!is_last) return;
  counted.finished = true;
  --unfinished_;
  if (counted.running) Leave(sequence);
  if (Prompt& prompt = prompts_[counted.prompt]; --prompt.unfinished == 0) Release(prompt.held);
}

}  // namespace rankherd
