#include "client/reply_set.h"

#include <memory>
#include <utility>

#include "common/vitals.h"
#include "rankherd/progress.h"

namespace rankherd {

void CountAsCaller() {
  struct Caller {
    Caller() {
      Vitals::Get().ChangeWaits([](Vitals::Waits& waits) { ++waits.callers; });
    }
    ~Caller() {
      Vitals::Get().ChangeWaits([](Vitals::Waits& waits) { --waits.callers; });
    }
  };
  thread_local const Caller caller;
  ReportProgress();
}

void ReplySet::Deliver(size_t index, internal::Payload payload) {
  {
    const absl::MutexLock lock(mutex_);
    payloads_[index] = std::move(payload);
    --missing_;
  }
  RunCallbacksIfSettled();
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
    error_.Update(error);
  }
  RunCallbacksIfSettled();
}

bool ReplySet::WaitFor(absl::Duration timeout) {
  CountAsCaller();
  const absl::MutexLock lock(mutex_);
  if (Settled()) return true;
  const int for_ever = timeout == absl::InfiniteDuration() ? 1 : 0;
  ++waiters_;
  waiters_for_ever_ += for_ever;
  Vitals::Get().ChangeWaits([&](Vitals::Waits& waits) {
    ++waits.for_replies;
    waits.for_ever += for_ever;
  });
  if (mutex_.AwaitWithTimeout(absl::Condition(this, &ReplySet::Settled), timeout)) return true;
  EndWaits(1, for_ever);
  return false;
}

void ReplySet::EndWaits(int all, int for_ever) {
  waiters_ -= all;
  waiters_for_ever_ -= for_ever;
  Vitals::Get().ChangeWaits([&](Vitals::Waits& waits) {
    waits.for_replies -= all;
    waits.for_ever -= for_ever;
  });
}

absl::StatusOr<std::vector<internal::Payload>> ReplySet::Get() {
  WaitFor(absl::InfiniteDuration());
  const absl::MutexLock lock(mutex_);
  if (!error_.ok()) return error_;
  return payloads_;
}

void ReplySet::OnSettled(std::function<void(const absl::Status&)> callback) {
  {
    const absl::MutexLock lock(mutex_);
    callbacks_.push_back(std::move(callback));
  }
  RunCallbacksIfSettled();
}

void ReplySet::RunCallbacksIfSettled() {
  absl::ReleasableMutexLock lock(mutex_);
  if (!Settled()) return;
  // Here and not when the waiters wake, so that a driver never seems to wait for a reply that it
  // has.
  if (waiters_ > 0) EndWaits(waiters_, waiters_for_ever_);
  const auto callbacks = std::exchange(callbacks_, {});
  const absl::Status status = error_;
  lock.Release();
  for (const auto& callback : callbacks) callback(status);
}

absl::Status internal::AwaitAll(const std::vector<Replies*>& all) {
  const auto joined = std::make_shared<ReplySet>(all.size());
  for (size_t i = 0; i < all.size(); ++i) {
    all[i]->OnSettled([joined, i](const absl::Status& status) {
      if (status.ok()) {
        joined->Deliver(i, nullptr);
      } else {
        joined->Fail(status);
      }
    });
  }
  return joined->Get().status();
}

}  // namespace rankherd
