// This file runs independent tasks, which mostly wait for I/O, on a few threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace rankherd {

// Calls `task(index, lane)` for each index below `count`, on up to `lanes` threads. The calling
// thread is lane 0. After an error no further task starts, and the error is returned.
inline absl::Status ForEachInParallel(int64_t count, int lanes,
                                      absl::FunctionRef<absl::Status(int64_t, int)> task) {
  std::atomic<int64_t> next = 0;
  const auto work = [&](int lane) {
    absl::Status status;
    for (int64_t index = 0; status.ok() && (index = next++) < count;) status = task(index, lane);
    next = count;
    return status;
  };
  std::vector<std::future<absl::Status>> others;
  for (int lane = 1; lane < std::min<int64_t>(lanes, count); ++lane)
    others.push_back(std::async(std::launch::async, work, lane));
  absl::Status status = work(0);
  for (std::future<absl::Status>& other : others) status.Update(other.get());
  return status;
}

}  // namespace rankherd
