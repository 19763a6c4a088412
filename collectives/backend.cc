#include "collectives/backend.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "common/status.h"
#include "runtime/agent_link.h"

namespace rankherd {

bool Backend::aborted() const { return aborted_ || AgentLink::interrupted(); }

absl::Status Backend::Poll(absl::FunctionRef<absl::StatusOr<bool>()> done, Awaited awaited) const {
  using std::chrono::milliseconds, std::chrono::steady_clock;
  struct Pace {
    int burst;
    steady_clock::duration eager_period;
    // After the eager period, each sleep lasts the time waited so far divided by this.
    int nap_divisor;
    steady_clock::duration longest_nap;
  };
  // On the CPU, polling is what moves the data, so a wait for data backs off much less than a wait
  // for peers does.
  const Pace pace = awaited == Awaited::kData ? Pace{16, milliseconds(10), 1000, milliseconds(1)}
                                              : Pace{4, milliseconds(1), 20, milliseconds(5)};

  const steady_clock::time_point start = steady_clock::now();
  while (true) {
    for (int i = 0; i < pace.burst; ++i) {
      if (aborted()) return CommunicatorAborted();
      RH_ASSIGN(const bool finished, done());
      if (finished) return absl::OkStatus();
    }
    const steady_clock::duration waited = steady_clock::now() - start;
    if (waited < pace.eager_period) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min(waited / pace.nap_divisor, pace.longest_nap));
    }
  }
}

}  // namespace rankherd
