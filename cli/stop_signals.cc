#include "cli/stop_signals.h"

#include <csignal>
#include <iostream>

#include "absl/time/clock.h"
#include "common/os/process.h"

namespace rankherd {
namespace {

// Two signals within this time count as one, because programs such as timeout(1) send a signal both
// to their child and to its process group.
constexpr absl::Duration kSameSignal = absl::Milliseconds(100);

std::atomic<bool> pipe_broken = false;

}  // namespace

void StopSignals::Hold() {
  BlockStopSignals();
  std::signal(SIGPIPE, [](int) { pipe_broken = true; });
}

std::optional<bool> StopSignals::Await(absl::Duration timeout) {
  int signal = AwaitStopSignal(timeout);
  if (signal == 0 && pipe_broken.exchange(false)) signal = SIGHUP;
  if (signal == 0) return std::nullopt;
  const bool is_stop_signal = signal == SIGINT || signal == SIGTERM;
  const bool is_second =
      is_stop_signal && first_stop_signal_ && absl::Now() - *first_stop_signal_ > kSameSignal;
  if (signal == SIGINT && !first_stop_signal_ && has_steps_)
    std::cerr << "\nsaving the last finished step; a second Ctrl-C does not wait for that\n";
  if (is_stop_signal && !first_stop_signal_) first_stop_signal_ = absl::Now();
  if (is_second || signal == SIGINT || signal == SIGHUP) interrupted_ = true;
  return !is_second;
}

}  // namespace rankherd
