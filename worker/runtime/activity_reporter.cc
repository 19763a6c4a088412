#include "worker/runtime/activity_reporter.h"

#include <algorithm>

#include "absl/time/clock.h"

namespace rankherd {

ActivityReporter::ActivityReporter(AgentLink& link)
    : link_(link), thread_([this](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          absl::SleepFor(absl::Milliseconds(100));
          SendIfChanged();
        }
      }) {}

void ActivityReporter::AddRole(const std::string& role) {
  const absl::MutexLock lock(mutex_);
  if (std::ranges::count(report_.activity().roles(), role) > 0) return;
  report_.mutable_activity()->add_roles(role);
  link_.Send(report_);
}

void ActivityReporter::Begin(std::string_view role, std::string_view method) {
  const absl::MutexLock lock(mutex_);
  report_.mutable_activity()->set_role(role);
  report_.mutable_activity()->set_method(method);
  changed_ = true;
}

void ActivityReporter::SendIfChanged() {
  const absl::MutexLock lock(mutex_);
  if (std::exchange(changed_, false)) link_.Send(report_);
}

}  // namespace rankherd
