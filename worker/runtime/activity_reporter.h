// Tells the controller which actors a worker hosts, and what they are doing.
#pragma once

#include <string>
#include <string_view>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "common/agent_link.h"

namespace rankherd {

// Reports from a thread of its own, at a bounded rate, so a call pays only for a lock.
class ActivityReporter {
 public:
  explicit ActivityReporter(AgentLink& link);

  // Reported at once, so that an error can name the role.
  void AddRole(const std::string& role);
  void Begin(std::string_view role, std::string_view method);
  void End() { Begin("", ""); }

 private:
  void SendIfChanged();

  AgentLink& link_;
  absl::Mutex mutex_;
  wire::Report report_ ABSL_GUARDED_BY(mutex_);
  bool changed_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread thread_;
};

}  // namespace rankherd
