#include "runtime/drill.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <stdexcept>

#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "common/log.h"
#include "rankherd/progress.h"

namespace rankherd {

bool BeginDrill(const Drills& drills, int rank, wire::Drill::Kind kind) {
  const bool due = std::ranges::any_of(drills, [&](const wire::Drill& drill) {
    return drill.rank() == rank && drill.kind() == kind;
  });
  if (due) RH_LOG(kWarning, "injecting ", absl::AsciiStrToLower(wire::Drill::Kind_Name(kind)));
  return due;
}

void RunDrills(const Drills& drills, int rank) {
  const auto due = [&](wire::Drill::Kind kind) { return BeginDrill(drills, rank, kind); };
  if (due(wire::Drill::SLOW)) {
    for (int tenth = 0; tenth < 150; ++tenth) {
      absl::SleepFor(absl::Milliseconds(100));
      ReportProgress();
    }
  }
  if (due(wire::Drill::CRASH)) raise(SIGSEGV);
  if (due(wire::Drill::EXCEPTION)) throw std::runtime_error("this exception was injected");
  if (due(wire::Drill::OOM)) ::operator delete(::operator new(kDrillAllocationBytes));
  if (due(wire::Drill::HANG)) {
    while (true) pause();
  }
}

}  // namespace rankherd
