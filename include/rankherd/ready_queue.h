// This file defines ReadyQueue, with which a driver handles many futures in the order in which they
// become ready.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "rankherd/future.h"

namespace rankherd {

// Unlike repeated calls of AwaitAny(), a ReadyQueue takes futures of different types, and its cost
// does not grow with the number of futures that are still running. Use it on one thread.
class ReadyQueue {
 public:
  ReadyQueue();
  ~ReadyQueue();

  // Puts `tag` into the queue once `future` has succeeded or failed.
  template <class T>
  void Watch(const Future<T>& future, int64_t tag) {
    Watch(internal::FutureParts::SharedOf(future), tag);
  }

  // Removes and returns the tags in the queue, without blocking.
  std::vector<int64_t> Poll();

  // Works like Poll(), but first waits until the queue has a tag. It returns an empty list if no
  // future is being watched.
  std::vector<int64_t> Take();

 private:
  struct State;

  void Watch(const std::shared_ptr<internal::Replies>& replies, int64_t tag);

  std::shared_ptr<State> state_;
};

}  // namespace rankherd
