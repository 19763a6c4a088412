#include "runtime/client/reply_set.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/time/clock.h"
#include "common/actor_names.h"
#include "grpcpp/alarm.h"
#include "rankherd/error.h"
#include "rankherd/progress.h"
#include "runtime/vitals.h"

namespace rankherd {

namespace {

thread_local bool is_uncounted = false;

}  // namespace

void DoNotCountAsCaller() { is_uncounted = true; }

void CountAsCaller() {
  if (is_uncounted) return;
  struct Counted {
    Counted() {
      Vitals::Get().ChangeWaits([](Vitals::Waits& waits) { ++waits.callers; });
    }
    ~Counted() {
      Vitals::Get().ChangeWaits([](Vitals::Waits& waits) { --waits.callers; });
    }
  };
  thread_local const Counted counted;
  ReportProgress();
}

ReplySet::ReplySet(size_t count) : payloads_(count), missing_(count) {}

ReplySet::~ReplySet() {
  if (farewell_) farewell_(payloads_, given_up_ ? absl::OkStatus() : error_);
}

void ReplySet::Deliver(size_t index, internal::Payload payload) {
  {
    const absl::MutexLock lock(mutex_);
    if (missing_ == 0) return;
    payloads_[index] = std::move(payload);
    --missing_;
  }
  AnnounceIfSettled();
}

void ReplySet::DeliverEarly(size_t index, internal::Payload payload) {
  const absl::MutexLock lock(mutex_);
  early_.emplace_back(static_cast<int>(index), std::move(payload));
}

std::vector<std::pair<int, internal::Payload>> ReplySet::TakeEarly() {
  const absl::MutexLock lock(mutex_);
  return std::exchange(early_, {});
}

void ReplySet::Fail(const absl::Status& error) {
  {
    const absl::MutexLock lock(mutex_);
    if (missing_ > 0) error_.Update(error);
  }
  AnnounceIfSettled();
}

bool ReplySet::failed() {
  const absl::MutexLock lock(mutex_);
  return !error_.ok() && !given_up_;
}

bool ReplySet::expires() {
  const absl::MutexLock lock(mutex_);
  return expires_ && !Settled();
}

void ReplySet::MarkAsExpiring() {
  const absl::MutexLock lock(mutex_);
  expires_ = true;
}

void ReplySet::OnReady(std::function<void()> callback) {
  {
    const absl::MutexLock lock(mutex_);
    callbacks_.push_back(std::move(callback));
  }
  AnnounceIfSettled();
}

void ReplySet::Cancel() { GiveUp(absl::StatusCode::kCancelled, "was cancelled"); }

void ReplySet::ExpireIn(absl::Duration timeout) {
  const absl::MutexLock lock(mutex_);
  if (Settled() || timeout == absl::InfiniteDuration()) return;
  expires_ = true;
  alarms_.emplace_back(std::make_unique<grpc::Alarm>())
      ->Set(absl::ToChronoTime(absl::Now() + timeout),
            [weak = weak_from_this(), timeout](bool due) {
              const std::shared_ptr<ReplySet> set = due ? weak.lock() : nullptr;
              if (set == nullptr) return;
              set->GiveUp(absl::StatusCode::kDeadlineExceeded,
                          "ran out of its " + absl::FormatDuration(timeout));
            });
}

void ReplySet::GiveUp(absl::StatusCode code, std::string_view what) {
  std::vector<v1::ActorRef> silent;
  {
    const absl::MutexLock lock(mutex_);
    if (Settled()) return;
    for (size_t index = 0; index < payloads_.size(); ++index) {
      if (payloads_[index] != nullptr) continue;
      silent.emplace_back().set_role(calls_.role);
      silent.back().set_rank(calls_.first_rank + static_cast<int>(index));
    }
    // The ranks that have not replied are not named as culprits, because they may be waiting for
    // another rank.
    v1::Error error = MakeError(v1::Error::ACTOR_EXCEPTION,
                                absl::StrCat("its call of ", calls_.method, " ", what));
    if (!calls_.role.empty()) {
      absl::StrAppend(error.mutable_summary(), ", with no reply from ", ListActors(silent));
      std::vector<std::string> labels(silent.size());
      std::ranges::transform(silent, labels.begin(), [](const auto& one) { return LabelOf(one); });
      AddEvidence(error, "unanswered", labels);
    }
    error_ = ToStatus(error, code);
    given_up_ = true;
  }
  for (const v1::ActorRef& actor : silent) calls_.cancel(actor.rank() - calls_.first_rank);
  AnnounceIfSettled();
}

bool ReplySet::WaitFor(absl::Duration timeout) {
  CountAsCaller();
  const absl::MutexLock lock(mutex_);
  if (Settled()) return true;
  const int untimed = timeout == absl::InfiniteDuration() && !expires_ ? 1 : 0;
  ++waiters_;
  untimed_waiters_ += untimed;
  Vitals::Get().ChangeWaits([&](Vitals::Waits& waits) {
    ++waits.for_replies;
    waits.untimed += untimed;
  });
  if (mutex_.AwaitWithTimeout(absl::Condition(this, &ReplySet::Settled), timeout)) return true;
  EndWaits(1, untimed);
  return false;
}

void ReplySet::EndWaits(int all, int untimed) {
  waiters_ -= all;
  untimed_waiters_ -= untimed;
  Vitals::Get().ChangeWaits([&](Vitals::Waits& waits) {
    waits.for_replies -= all;
    waits.untimed -= untimed;
  });
}

absl::StatusOr<std::vector<internal::Payload>> ReplySet::Get() {
  WaitFor(absl::InfiniteDuration());
  const absl::MutexLock lock(mutex_);
  if (!error_.ok()) return error_;
  return payloads_;
}

void ReplySet::ForwardTo(const std::shared_ptr<ReplySet>& joined, size_t index) {
  {
    const absl::MutexLock lock(mutex_);
    // Drop the sets that no longer exist, or repeated AwaitAny() calls would make this list grow.
    std::erase_if(dependents_, [](const auto& entry) { return entry.first.expired(); });
    dependents_.emplace_back(joined, index);
  }
  if (expires()) joined->MarkAsExpiring();
  AnnounceIfSettled();
}

void ReplySet::AnnounceIfSettled() {
  absl::ReleasableMutexLock lock(mutex_);
  if (!Settled()) return;
  // Update the vitals here instead of when the waiting threads wake up. Otherwise the deadlock
  // detector could see the driver waiting for a reply that has already arrived.
  if (waiters_ > 0) EndWaits(waiters_, untimed_waiters_);
  const auto dependents = std::exchange(dependents_, {});
  const auto callbacks = std::exchange(callbacks_, {});
  const absl::Status status = error_;
  lock.Release();
  for (const auto& [weak, index] : dependents) {
    const std::shared_ptr<ReplySet> joined = weak.lock();
    if (joined == nullptr) continue;
    if (status.ok()) {
      joined->Deliver(index, nullptr);
    } else {
      joined->Fail(status);
    }
  }
  for (const std::function<void()>& callback : callbacks) callback();
}

std::shared_ptr<internal::Replies> internal::FailedReplies(const absl::Status& error) {
  auto replies = std::make_shared<ReplySet>(1);
  replies->Fail(error.ok() ? absl::InternalError("a future was failed without an error") : error);
  return replies;
}

std::shared_ptr<internal::Replies> internal::JoinReplies(
    std::vector<std::shared_ptr<Replies>> all) {
  if (all.size() == 1) return all.front();
  auto joined = std::make_shared<ReplySet>(all.size());
  joined->Describe({.method = "several parts", .cancel = [all](size_t i) { all[i]->Cancel(); }});
  for (size_t i = 0; i < all.size(); ++i) static_cast<ReplySet&>(*all[i]).ForwardTo(joined, i);
  return joined;
}

absl::Status internal::AwaitAll(const std::vector<Replies*>& all) {
  const auto joined = std::make_shared<ReplySet>(all.size());
  for (size_t i = 0; i < all.size(); ++i) static_cast<ReplySet*>(all[i])->ForwardTo(joined, i);
  return joined->Get().status();
}

int internal::AwaitAny(const std::vector<Replies*>& all) {
  if (all.empty()) return -1;
  const auto joined = std::make_shared<ReplySet>(1);
  for (Replies* replies : all) static_cast<ReplySet*>(replies)->ForwardTo(joined, 0);
  joined->WaitFor(absl::InfiniteDuration());
  const auto settled = [](Replies* replies) { return replies->WaitFor(absl::ZeroDuration()); };
  return static_cast<int>(std::ranges::find_if(all, settled) - all.begin());
}

}  // namespace rankherd
