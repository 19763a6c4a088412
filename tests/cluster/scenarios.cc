// The drivers of the jobs that the tests submit.
#include <atomic>
#include <future>
#include <map>
#include <thread>

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "tests/cluster/case_journal.h"
#include "tests/cluster/harness.h"
#include "tests/cluster/test_actors.h"
#include "tests/support/testing.h"

namespace rankherd {
namespace {

ActorGroup<Probe> Probes() { return ValueOrThrow(Trio().Create<Probe>("probe", {}).Get()); }

ActorGroup<Mishaps> Connected(const std::string& backend) {
  for (const char* group : {"first", "second"})
    ThrowIfError(ThisJob().CreateGroup(group, TrioRanks(kTrioSize)));
  return ValueOrThrow(Trio().Create<Mishaps>("rank", TextOf(backend)).Get());
}

absl::Status Construct(const std::string& config) {
  RH_TRY(ThisJob().CreateGroup("all", TrioRanks(kTrioSize)));
  return Trio().Create<Probe>("probe", TextOf(config)).Get().status();
}

// The driver waits for rank 0 for ever, and never looks at what rank 2 does.
absl::Status MisbehaveUnwatched(const std::string& how) {
  const ActorGroup<Probe> probes = Probes();
  std::ignore = probes.Call(2, Probe::kMisbehave, TextOf(how));
  return probes.Call(0, Probe::kAwaitFile, TextOf("/never")).Get().status();
}

// A rank that a busy machine has yet to run is no culprit, so this waits until all have run.
absl::Status MisbehaveOnAllRanks(const std::string& how) {
  const ActorGroup<Probe> probes = Probes();
  const auto failing = probes.Broadcast(Probe::kMisbehave, TextOf(how));
  RH_TRY(probes.Broadcast(Probe::kEcho, Text()).Get());
  return failing.Get().status();
}

absl::Status PollForever() {
  const auto never = Connected("Ucc").Broadcast(Mishaps::kRun, TextOf("no_send"));
  while (!never.WaitFor(absl::Seconds(1))) continue;
  return never.Get().status();
}

// For a while, two ranks wait for a third that has no call, and the main thread waits for them.
absl::Status CallLateFromAnotherThread() {
  const ActorGroup<Mishaps> ranks = Connected("Ucc");
  std::promise<Future<Text>> first;
  const std::jthread caller([&] {
    first.set_value(ranks.Call(0, Mishaps::kRun, TextOf("none")));
    std::ignore = ranks.Call(1, Mishaps::kRun, TextOf("none"));
    absl::SleepFor(absl::Seconds(3));
    std::ignore = ranks.Call(2, Mishaps::kRun, TextOf("none"));
  });
  return first.get_future().get().Get().status();
}

absl::Status TransferInBulkOnBusyCores() {
  const ActorGroup<Probe> probes = Probes();
  std::vector<std::jthread> loops(2 * std::thread::hardware_concurrency());
  for (std::jthread& loop : loops) {
    loop = std::jthread([](const std::stop_token& stop) {
      while (!stop.stop_requested()) continue;
    });
  }
  const Text bulk = TextOf(std::string(64 << 20, 'x'));
  for (const absl::Time end = absl::Now() + absl::Seconds(5); absl::Now() < end;)
    RH_TRY(probes.Broadcast(Probe::kEcho, bulk).Get());
  return absl::OkStatus();
}

absl::Status GatherInBulk() {
  RH_TRY(ThisJob().CreateGroup("all", TrioRanks(kTrioSize)));
  const std::string bulk(200'000, 'x');
  RH_ASSIGN(const std::vector<Text> replies,
            Probes().Broadcast(Probe::kGather, TextOf(bulk)).Get());
  for (const Text& reply : replies) {
    if (reply.value() != absl::StrCat(bulk, 0, bulk, 1, bulk, 2))
      return absl::DataLossError("a rank got other data");
  }
  return absl::OkStatus();
}

// Two gangs share the reservation. A worker of "one" dies, and from then on one of "rest".
absl::Status LoseAWorkerOfEachGang() {
  Job& job = ThisJob();
  const auto spawn = [&](const std::string& name, int slots, int max_restarts) {
    return job.Spawn({.name = name,
                      .program = "test-worker",
                      .reservation = "trio",
                      .slots = slots,
                      .max_restarts = max_restarts});
  };
  RH_ASSIGN(const Gang one, spawn("one", 1, 5));
  if (spawn("greedy", 3, 0).ok()) return absl::InternalError("a slot was given out twice");
  RH_ASSIGN(const Gang rest, spawn("rest", 0, 1));
  RH_ASSIGN(const auto first, one.Create<Probe>("first", {}).Get());
  RH_ASSIGN(const auto others, rest.Create<Probe>("others", {}).Get());
  RH_ASSIGN(const auto journals, others.Broadcast(Probe::kRecord, TextOf("x")).Get());
  const std::optional<v1::Error>& last = job.attempt().last_error;
  job.Say(absl::StrCat(rest.size(), " others have ", journals.back().value(), " after ",
                       last ? last->culprits(0).role() : "nothing"));
  return (last ? others.Call(1, Probe::kMisbehave, TextOf("exit"))
               : first.Call(0, Probe::kMisbehave, TextOf("exit")))
      .Get()
      .status();
}

}  // namespace

absl::Status RunScenario(const std::string& scenario) {
  const auto [name, argument] = std::pair<std::string, std::string>(absl::StrSplit(scenario, ':'));
  if (name == "suite") return RunRemainingTests(scenario.substr(name.size() + 1));
  if (name == "driver throws") throw std::logic_error("no plan");
  if (name == "no program")
    return ThisJob().Spawn({.name = "trio", .program = "no-such-worker"}).status();
  if (name == "driver as worker") return ThisJob().Spawn({.name = "trio"}).status();
  if (name == "two gangs") return LoseAWorkerOfEachGang();
  if (name == "constructor") return Construct(argument);
  if (name == "rank 2") return MisbehaveUnwatched(argument);
  if (name == "all ranks") return MisbehaveOnAllRanks(argument);
  if (name == "padded")
    return argument.size() > 60 << 20 ? absl::OkStatus() : absl::DataLossError("cut short");
  if (name == "idle") {
    Trio();
    absl::SleepFor(absl::InfiniteDuration());
  }
  if (name == "deferred") return Probes().Call(2, Probe::kDefer, TextOf(argument)).Get().status();
  if (name == "gather") return GatherInBulk();
  if (name == "poll") return PollForever();
  if (name == "late call") return CallLateFromAnotherThread();
  if (name == "bulk") return TransferInBulkOnBusyCores();
  return Connected(name).Broadcast(Mishaps::kRun, TextOf(argument)).Get().status();
}

}  // namespace rankherd
