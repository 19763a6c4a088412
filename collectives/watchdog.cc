#include "collectives/watchdog.h"

#include <cstdlib>
#include <thread>
#include <tuple>

#include "absl/time/clock.h"
#include "collectives/ucc_backend.h"
#include "rankherd/progress.h"
#include "runtime/agent_link.h"
#include "runtime/exception.h"

namespace rankherd {
namespace {

constexpr absl::Duration kWatchdogPeriod = absl::Milliseconds(20);
// The main thread gets this long to throw a failure itself, so that the error has a stack trace.
// After that, the watchdog reports the failure.
constexpr absl::Duration kTimeToClaim = absl::Milliseconds(200);
// This limit is larger than CUDA's launch queue, which bounds how far the host can run ahead.
constexpr size_t kMaxFollowedEvents = 4096;

}  // namespace

Watchdog& Watchdog::Get() {
  static auto* const watchdog = new Watchdog;
  return *watchdog;
}

Watchdog::Watchdog() {
  AgentLink* link = AgentLink::Current();
  if (link != nullptr) {
    link->BeforeStop(&Watchdog::AbortAll);
    link->AfterReset(&CloseUcc);
  }
  // exit() destroys LibTorch's CUDA state, and a poll after that would abort the process. Keeping
  // this lock stops the thread for good. The wait is bounded, because a poll may be stuck in CUDA.
  std::atexit([] { std::ignore = Get().polling_.try_lock_for(std::chrono::seconds(1)); });
  std::thread([this, link] {
    for (;; absl::SleepFor(kWatchdogPeriod)) {
      const std::scoped_lock lock(polling_);
      absl::Status failure;
      const absl::Status thrown = Catch([&] { failure = PollOnce(); });
      failure.Update(thrown);
      if (!failure.ok() && link != nullptr) link->ReportFault(failure);
    }
  }).detach();
}

void Watchdog::Watch(Ledger* ledger) {
  ledgers_.push_back(ledger);
  const absl::MutexLock lock(backends_mutex_);
  if (ledger->backends().data != nullptr) backends_[ledger] = ledger->backends();
}

void Watchdog::Forget(Ledger* ledger) {
  std::erase(ledgers_, ledger);
  const absl::MutexLock lock(backends_mutex_);
  backends_.erase(ledger);
}

void Watchdog::AdvanceAll() {
  for (Ledger* ledger : ledgers_) ledger->Advance();
}

void Watchdog::Follow(std::unique_ptr<StreamEvent> event) {
  const absl::MutexLock lock(ledgers_mutex);
  if (events_.size() < kMaxFollowedEvents) events_.push_back(std::move(event));
}

absl::Status Watchdog::PollOnce() {
  const absl::MutexLock lock(ledgers_mutex);
  // A failed event is dropped, because the main thread's next CUDA call will get the same error.
  for (; !events_.empty() && events_.front()->Reached().value_or(true); events_.pop_front()) {
    ReportProgress();
  }
  if (paused_) return absl::OkStatus();
  AdvanceAll();
  absl::Status failure;
  for (Ledger* ledger : ledgers_)
    failure.Update(ledger->TakeFailureOlderThan(absl::Now() - kTimeToClaim));
  return failure;
}

void Watchdog::AbortAll() {
  std::vector<Backends> all;
  {
    Watchdog& self = Get();
    const absl::MutexLock lock(self.backends_mutex_);
    for (const auto& [ledger, backends] : self.backends_) all.push_back(backends);
  }
  for (const Backends& backends : all) backends.guard->Abort();
  std::vector<std::jthread> aborts;
  aborts.reserve(all.size());
  for (const Backends& backends : all) aborts.emplace_back([&backends] { backends.data->Abort(); });
}

}  // namespace rankherd
