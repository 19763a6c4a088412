#include "collectives/backend.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "common/status.h"

namespace rankherd {

absl::Status Backend::Poll(absl::FunctionRef<absl::StatusOr<bool>()> done) const {
  using std::chrono::steady_clock;
  // On the CPU the poll itself moves the data, so it comes in bursts.
  constexpr int kBurst = 16;
  constexpr steady_clock::duration kEagerPeriod = std::chrono::milliseconds(10);
  constexpr steady_clock::duration kLongestNap = std::chrono::milliseconds(1);

  const steady_clock::time_point start = steady_clock::now();
  while (true) {
    for (int i = 0; i < kBurst; ++i) {
      if (aborted()) return absl::AbortedError("the communicator was aborted");
      RH_ASSIGN(const bool finished, done());
      if (finished) return absl::OkStatus();
    }
    const steady_clock::duration waited = steady_clock::now() - start;
    if (waited < kEagerPeriod) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min(waited / 1000, kLongestNap));
    }
  }
}

}  // namespace rankherd
