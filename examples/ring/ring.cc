// Actors in a ring pass their numbers on and add them up. The driver handles a call that fails.
#include "absl/time/clock.h"
#include "google/protobuf/wrappers.pb.h"
#include "rankherd/collective.h"
#include "rankherd/run.h"

using namespace rankherd;  // NOLINT(google-build-using-namespace)
using Number = google::protobuf::Int64Value;

Number NumberOf(int64_t value) {
  Number number;
  number.set_value(value);
  return number;
}

struct Ring {
  static constexpr std::string_view kType = "ring";
  using Config = Number;  // A rank that is to hang, or -1.
  static constexpr Method<Ring, Number, Number> kTurn{"turn"};
  static constexpr Method<Ring, Number, Number> kDivide{"divide"};
};

class RingActor final : public Actor {
 public:
  RingActor(ActorContext& context, const Number& stuck_rank)
      : group_(context, "ring"),
        stuck_(context.rank() == stuck_rank.value()),
        held_(group_.rank()) {}

  absl::StatusOr<Number> Turn(const Number& places) {
    if (stuck_) absl::SleepFor(absl::InfiniteDuration());
    int64_t sum = held_;
    group_.Shift(held_, sum, static_cast<int>(places.value()), "numbers");
    group_.AllReduce(sum, Reduction::kSum, "sum");
    return NumberOf(sum);
  }

  absl::StatusOr<Number> Divide(const Number& dividend) {
    if (held_ == 0) return absl::OutOfRangeError("it holds a zero");
    return NumberOf(dividend.value() / held_);
  }

 private:
  CollectiveGroup group_;
  const bool stuck_;
  int64_t held_;
};

absl::Status Drive(Job& job) {
  RH_ASSIGN(const auto run, JobRun::Open(job));
  const int stuck_rank = job.attempt().number == 0 ? run->arguments().value("stuck_rank", -1) : -1;
  RH_ASSIGN(const Gang gang, job.Spawn({.name = "ring"}));
  RH_TRY(job.CreateGroup("ring", gang.members()));
  RH_ASSIGN(const auto ring, gang.Create<Ring>("ring", NumberOf(stuck_rank)).Get());
  for (int step = 1; step <= run->spec().steps(); ++step) {
    job.SetPhase(step, "turn");
    RH_ASSIGN(const auto sums, ring.Broadcast(Ring::kTurn, NumberOf(1)).Get());
    const auto quotients = ring.Broadcast(Ring::kDivide, NumberOf(60)).Get();
    // The error names whoever holds the zero now, and the job goes on.
    const std::optional<v1::Error> error = ErrorIn(quotients.status());
    if (!error || error->culprits().empty()) return quotients.status();
    RH_TRY(run->FinishStep(step, run->spec().steps(),
                           {{"sum", sums[0].value()}, {"zero_at", error->culprits(0).rank()}}));
  }
  return run->Close();
}

int main() {
  ActorRegistry actors;
  actors.Add<Ring, RingActor>()
      .On(Ring::kTurn, &RingActor::Turn)
      .On(Ring::kDivide, &RingActor::Divide);
  return RunProgram(actors, Drive);
}
