#include "client/reply_set.h"

#include <memory>
#include <utility>

namespace rankherd {

void ReplySet::Deliver(size_t index, internal::Payload payload) {
  {
    const absl::MutexLock lock(mutex_);
    payloads_[index] = std::move(payload);
    --missing_;
  }
  RunCallbacksIfSettled();
}

void ReplySet::Fail(const absl::Status& error) {
  {
    const absl::MutexLock lock(mutex_);
    error_.Update(error);
  }
  RunCallbacksIfSettled();
}

bool ReplySet::WaitFor(absl::Duration timeout) {
  const absl::MutexLock lock(mutex_);
  return mutex_.AwaitWithTimeout(absl::Condition(this, &ReplySet::Settled), timeout);
}

absl::StatusOr<std::vector<internal::Payload>> ReplySet::Get() {
  const absl::MutexLock lock(mutex_, absl::Condition(this, &ReplySet::Settled));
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
