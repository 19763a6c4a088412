#include "rankherd/ready_queue.h"

#include <set>
#include <utility>

#include "runtime/client/reply_set.h"

namespace rankherd {

struct ReadyQueue::State {
  absl::Mutex mutex;
  std::vector<int64_t> ready ABSL_GUARDED_BY(mutex);
  // The futures that are not ready. They are kept alive here, since their owners may drop them.
  std::multiset<std::shared_ptr<internal::Replies>> watched ABSL_GUARDED_BY(mutex);
  // The number of watched futures that have a deadline.
  int expiring ABSL_GUARDED_BY(mutex) = 0;
  // Take() waits on this set, so that hang detection sees a driver that waits for replies.
  std::shared_ptr<ReplySet> bell ABSL_GUARDED_BY(mutex);
};

ReadyQueue::ReadyQueue() : state_(std::make_shared<State>()) {}

ReadyQueue::~ReadyQueue() = default;

void ReadyQueue::Watch(const std::shared_ptr<internal::Replies>& replies, int64_t tag) {
  const int expires = static_cast<ReplySet&>(*replies).expires() ? 1 : 0;
  absl::ReleasableMutexLock lock(state_->mutex);
  const auto entry = state_->watched.insert(replies);
  state_->expiring += expires;
  lock.Release();

  replies->OnReady([weak = std::weak_ptr(state_), entry, expires, tag] {
    const std::shared_ptr<State> state = weak.lock();
    if (state == nullptr) return;
    absl::ReleasableMutexLock held(state->mutex);
    state->ready.push_back(tag);
    state->watched.erase(entry);
    state->expiring -= expires;
    const std::shared_ptr<ReplySet> bell = std::exchange(state->bell, nullptr);
    held.Release();
    if (bell != nullptr) bell->Deliver(0, nullptr);
  });
}

std::vector<int64_t> ReadyQueue::Poll() {
  const absl::MutexLock lock(state_->mutex);
  return std::exchange(state_->ready, {});
}

std::vector<int64_t> ReadyQueue::Take() {
  absl::ReleasableMutexLock lock(state_->mutex);
  if (!state_->ready.empty() || state_->watched.empty()) return std::exchange(state_->ready, {});
  const std::shared_ptr<ReplySet> bell = state_->bell = std::make_shared<ReplySet>(1);
  const bool expires = state_->expiring > 0;
  lock.Release();
  if (expires) bell->MarkAsExpiring();
  bell->WaitFor(absl::InfiniteDuration());
  return Poll();
}

}  // namespace rankherd
