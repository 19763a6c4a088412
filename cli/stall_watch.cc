#include "cli/stall_watch.h"

#include <csignal>
#include <iostream>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/observer_clock.h"
#include "common/text.h"
#include "runtime/python_process.h"
#include "runtime/vitals.h"

namespace rankherd {
namespace {

[[noreturn]] void Watch() {
  constexpr absl::Duration kPeriod = absl::Seconds(1);
  uint64_t progress = 0;
  for (absl::Duration still;; absl::SleepFor(kPeriod)) {
    const uint64_t before = std::exchange(progress, Vitals::page().progress);
    still = progress == before ? still + kPeriod : absl::ZeroDuration();
    const ActivityCell activity = Vitals::page().activity.Load();
    if (still != kLongWait || activity.declared.what.view().empty()) continue;
    std::cerr << Printable(absl::StrCat("warning: this command has been ",
                                        activity.declared.what.view(), " for ", Rounded(still),
                                        "\n", PythonProcess::StackOfAwaitedChild()));
  }
}

}  // namespace

void WatchForStalls() {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread(Watch).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace rankherd
