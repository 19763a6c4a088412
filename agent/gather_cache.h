// GatherCache holds the results of large bootstrap all-gathers for a while. The controller sends
// such a result to one agent only, and the other agents fetch it from each other along a tree.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <tuple>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "rankherd/wire/agent.pb.h"

namespace rankherd {

// This class is thread-safe.
class GatherCache {
 public:
  void Add(const wire::GatherId& id, const wire::Gathered& data) {
    const absl::MutexLock lock(mutex_);
    const absl::Time now = absl::Now();
    std::erase_if(results_, [&](const auto& entry) { return now - entry.second.added > kKeptFor; });
    results_[KeyOf(id)] = {std::make_shared<const wire::Gathered>(data), now};
  }

  // Returns null if the result has not arrived within `timeout`.
  std::shared_ptr<const wire::Gathered> Await(const wire::GatherId& id, absl::Duration timeout) {
    const absl::MutexLock lock(mutex_);
    const auto has_arrived = [results = &results_, key = KeyOf(id)] {
      return results->contains(key);
    };
    if (!mutex_.AwaitWithTimeout(absl::Condition(&has_arrived), timeout)) return nullptr;
    return results_.at(KeyOf(id)).data;
  }

  void Forget(const std::string& job) {
    const absl::MutexLock lock(mutex_);
    std::erase_if(results_, [&](const auto& entry) { return std::get<0>(entry.first) == job; });
  }

 private:
  static constexpr absl::Duration kKeptFor = absl::Minutes(15);

  struct Result {
    std::shared_ptr<const wire::Gathered> data;
    absl::Time added;
  };
  using Key = std::tuple<std::string, int64_t, int64_t>;
  static Key KeyOf(const wire::GatherId& id) { return {id.job(), id.epoch(), id.round()}; }

  absl::Mutex mutex_;
  std::map<Key, Result> results_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
