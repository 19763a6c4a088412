// Mailbox is an unbounded queue with many producer threads and one consumer thread (MPSC).
#pragma once

#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"

namespace rankherd {

template <class T>
class Mailbox {
 public:
  // Adds an item without blocking. If the mailbox is closed, the item is dropped.
  void Push(T item) {
    const absl::MutexLock lock(mutex_);
    if (!closed_) items_.push_back(std::move(item));
  }

  // Waits for an item, and then removes and returns all queued items. It returns an empty list once
  // the mailbox is closed and drained.
  std::vector<T> Take() {
    const absl::MutexLock lock(mutex_, absl::Condition(this, &Mailbox::HasNews));
    return std::exchange(items_, {});
  }

  // Works like Take(), but returns an empty list if no item arrives within `timeout`.
  std::vector<T> TakeWithin(absl::Duration timeout) {
    const absl::MutexLock lock(mutex_);
    mutex_.AwaitWithTimeout(absl::Condition(this, &Mailbox::HasNews), timeout);
    return std::exchange(items_, {});
  }

  // Hands each item to `consume`, in order, until the mailbox is closed and drained.
  template <class Consume>
  void Drain(Consume consume) {
    for (auto items = Take(); !items.empty(); items = Take()) {
      for (T& item : items) consume(std::move(item));
    }
  }

  void Close() {
    const absl::MutexLock lock(mutex_);
    closed_ = true;
  }

 private:
  bool HasNews() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return closed_ || !items_.empty(); }

  absl::Mutex mutex_;
  std::vector<T> items_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace rankherd
