// This file runs work that may never end, such as a call into a dead file system.
#pragma once

#include <future>
#include <thread>
#include <utility>

namespace rankherd {

// Runs `task` on a detached thread. Unlike the future of std::async, the returned future does not
// block in its destructor, so the caller can give up on the task.
template <class Task>
auto RunDetached(Task task) {
  std::packaged_task<decltype(task())()> packaged(std::move(task));
  auto outcome = packaged.get_future();
  std::thread(std::move(packaged)).detach();
  return outcome;
}

}  // namespace rankherd
