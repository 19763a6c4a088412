#include <thread>

#include "actors/trained_model.h"
#include "common/text.h"
#include "rankherd/ready_queue.h"
#include "re2/re2.h"
#include "tests/cluster/harness.h"
#include "tests/cluster/test_actors.h"
#include "tests/support/testing.h"

namespace rankherd {
namespace {

class InDriverActors : public testing::Test {
 protected:
  static ActorGroup<Probe> NewProbes(const std::string& role) {
    return ValueOrThrow(Trio().Create<Probe>(role, {}).Get());
  }

  static const ActorGroup<Probe>& probes() {
    static const auto* const group = new ActorGroup<Probe>(NewProbes("probe"));
    return *group;
  }

  Text Gate() const { return TextOf(folder_.path() / "gate"); }

  // Also waits for the workers to get past it.
  void OpenGate() const {
    folder_.Write("gate", "");
    ASSERT_OK(probes().Broadcast(Probe::kReverse, Text()).Get());
  }

  TemporaryFolder folder_;
};

TEST_F(InDriverActors, RanksMayShareARequest) {
  const auto one = std::make_shared<const Text>(TextOf("ab"));
  const auto other = std::make_shared<const Text>(TextOf("cd"));
  const auto replies =
      ValueOrThrow(probes().ScatterShared(Probe::kReverse, {one, other, one}).Get());
  EXPECT_EQ(replies[0].value() + replies[1].value() + replies[2].value(), "badcba");
}

TEST_F(InDriverActors, ScatterGivesEachRankItsOwnRequest) {
  const auto replies = ValueOrThrow(
      probes().Scatter(Probe::kReverse, {TextOf("ab"), TextOf(""), TextOf("cd")}).Get());
  ASSERT_EQ(replies.size(), 3);
  EXPECT_EQ(replies[0].value() + "|" + replies[1].value() + "|" + replies[2].value(), "ba||dc");
}

TEST_F(InDriverActors, SplitSharesItemsOutAndGathersThemInOrder) {
  const auto claims = [](std::string_view letters) {
    List items;
    for (const char letter : letters) items.add_values()->set_string_value(std::string(1, letter));
    const List claimed =
        ValueOrThrow(probes().Split(Probe::kClaim, items, &List::mutable_values).Get());
    std::string joined;
    for (const auto& claim : claimed.values()) joined += claim.string_value();
    return joined;
  };
  EXPECT_EQ(claims("abcdefg"), "a0b0c0d1e1f2g2");
  EXPECT_EQ(claims("a"), "a0");
  EXPECT_EQ(claims(""), "");
}

TEST_F(InDriverActors, APayloadFarOverGrpcsLimitGoesBothWays) {
  std::string bytes(80 << 20, 'x');
  for (size_t i = 0; i < bytes.size(); i += 4099) bytes[i] = static_cast<char>(i);
  const Text there = ValueOrThrow(probes().Call(2, Probe::kReverse, TextOf(bytes)).Get());
  EXPECT_EQ(there.value().back(), bytes.front());
  EXPECT_TRUE(ValueOrThrow(probes().Call(0, Probe::kReverse, there).Get()).value() == bytes);
}

// A sanitizer's allocator holds on to what is freed.
#ifndef RANKHERD_SANITIZED
TEST_F(InDriverActors, ACallOf64MiBTakesAFewCopiesHoweverOftenItIsMade) {
  constexpr int64_t kBytes = 64 << 20;
  const auto kibibytes = [](const std::string& field) {
    int64_t value = 0;
    EXPECT_TRUE(RE2::PartialMatch(ValueOrThrow(ReadFile("/proc/self/status", 1 << 20)),
                                  field + R"(:\s+(\d+))", &value));
    return value;
  };
  const Text request = TextOf(std::string(kBytes, 'x'));
  ASSERT_OK(AppendWhole("/proc/self/clear_refs", "5"));  // Starts the peak afresh.
  const int64_t before = kibibytes("VmRSS");
  for (int i = 0; i < 8; ++i) ASSERT_OK(probes().Call(1, Probe::kEcho, request).Get());
  EXPECT_LT((kibibytes("VmHWM") - before) << 10, 6 * kBytes);
}
#endif

TEST_F(InDriverActors, AllWorkersSeeOneOrderOfCallsFromManyThreadsAndRoles) {
  const std::vector<ActorGroup<Probe>> roles = {probes(), NewProbes("colocated")};
  {
    std::vector<std::jthread> callers(4);
    for (size_t caller = 0; caller < callers.size(); ++caller) {
      callers[caller] = std::jthread([&, caller] {
        for (int i = 0; i < 500; ++i)
          std::ignore = roles[caller % 2].Broadcast(Probe::kRecord, TextOf(std::to_string(caller)));
      });
    }
  }
  const auto journals = ValueOrThrow(probes().Broadcast(Probe::kRecord, Text()).Get());
  EXPECT_EQ(journals[0].value().size(), 2000);
  EXPECT_EQ(journals[1].value(), journals[0].value());
  EXPECT_EQ(journals[2].value(), journals[0].value());
}

TEST_F(InDriverActors, ACallDoesNotBlockItsCallerOrOtherWorkers) {
  const Future<Text> held = probes().Call(0, Probe::kAwaitFile, Gate());
  EXPECT_OK(probes().Call(1, Probe::kReverse, Text()).Get());
  EXPECT_FALSE(held.WaitFor(absl::Milliseconds(1)));
  OpenGate();
  EXPECT_TRUE(held.WaitFor(absl::ZeroDuration()));
}

TEST_F(InDriverActors, OneRanksErrorReturnsWhileTheOthersStillWait) {
  const Future<Text> held = probes().Call(0, Probe::kAwaitFile, Gate());
  const auto refused = probes().Broadcast(Probe::kRefuse, Gate());
  EXPECT_THAT(AwaitAll(held, refused), FailsWith("probe/1 failed in refuse: not here"));
  EXPECT_TRUE(absl::IsNotFound(refused.Get().status()));
  OpenGate();
}

TEST_F(InDriverActors, AwaitAnyReturnsWithTheFirstToSucceedOrFail) {
  const Future<Text> held = probes().Call(0, Probe::kAwaitFile, Gate());
  EXPECT_EQ(AwaitAny(held, probes().Call(1, Probe::kReverse, Text())), 1);
  EXPECT_EQ(AwaitAny(std::vector{held, held, probes().Call(1, Probe::kRefuse, Text())}), 2);
  EXPECT_EQ(AwaitAny(std::vector<Future<Text>>()), -1);
  EXPECT_FALSE(held.WaitFor(absl::ZeroDuration()));
  OpenGate();
  EXPECT_OK(AwaitAll(std::vector{held}));
}

TEST_F(InDriverActors, ScatterFromCallsOnlyItsRanks) {
  const Future<Text> held = probes().Call(0, Probe::kAwaitFile, Gate());
  const auto shared = std::make_shared<const Text>(TextOf("ab"));
  const auto replies = probes().ScatterFrom(1, Probe::kReverse, {shared, shared}).Get();
  EXPECT_EQ(ValueOrThrow(replies).at(1).value(), "ba");
  EXPECT_FALSE(probes().ScatterFrom(2, Probe::kReverse, {shared, shared}).Get().ok());
  OpenGate();
}

TEST_F(InDriverActors, AnActorServesOtherCallsWhileItDefersReplies) {
  const auto defer = [](const char* how) { return probes().Call(1, Probe::kDefer, TextOf(how)); };
  const Future<std::vector<Text>> held = AllOf(std::vector{defer("hold"), defer("hold")});
  const Future<Text> dropped = defer("drop");
  ReadyQueue ready;
  ready.Watch(held, 1);
  ready.Watch(dropped, 2);
  EXPECT_THAT(ready.Take(), ElementsAre(2));
  EXPECT_THAT(dropped.Get(), FailsWith("dropped the call without a reply"));
  EXPECT_THAT(AllOf(std::vector{defer("hold"), dropped}).Get(), FailsWith("dropped the call"));
  EXPECT_THAT(ready.Poll(), IsEmpty());

  EXPECT_EQ(ValueOrThrow(defer("free").Get()).value(), "4");
  EXPECT_THAT(ready.Take(), ElementsAre(1));
  EXPECT_EQ(ValueOrThrow(held.Get()).at(0).value() + held.Get()->at(1).value(), "12");
  EXPECT_THAT(ready.Take(), IsEmpty());
}

TEST_F(InDriverActors, ADeadlineNamesTheRanksThatHaveNotReplied) {
  const Text open = TextOf(folder_.path());
  const auto call = probes().Scatter(Probe::kAwaitFile, {open, Gate(), open});
  for (const int rank : {0, 2}) ASSERT_OK(probes().Call(rank, Probe::kReverse, Text()).Get());
  const absl::Status late = AwaitAll(call.WithTimeout(absl::Milliseconds(20)));
  EXPECT_TRUE(absl::IsDeadlineExceeded(late));
  EXPECT_THAT(late, FailsWith("await_file ran out of its 20ms, with no reply from probe/1"));
  EXPECT_THAT(ToJson(ErrorIn(late).value_or(v1::Error())),
              HasSubstr(R"("unanswered":["probe/1"])"));
  OpenGate();
  EXPECT_EQ(call.Get().status(), late);
  EXPECT_OK(probes().Call(0, Probe::kReverse, Text()).WithTimeout(absl::Hours(1)).Get());
}

TEST_F(InDriverActors, CancellingEndsAMethodThatAsksAndDropsOnlyCallsToOneRank) {
  const auto journal = [&] {
    return ValueOrThrow(probes().Call(0, Probe::kRecord, Text()).Get()).value();
  };
  const std::string before = journal();
  const Future<Text> running = probes().Call(0, Probe::kAwaitCancel, Gate());
  const Future<Text> alone = probes().Call(0, Probe::kRecord, TextOf("alone"));
  const auto together = probes().Broadcast(Probe::kRecord, TextOf("together"));
  ASSERT_OK(probes().Call(1, Probe::kAwaitFile, Gate()).Get());
  alone.Cancel();
  together.Cancel();
  running.Cancel();
  EXPECT_TRUE(absl::IsCancelled(running.Get().status()));
  EXPECT_THAT(alone.Get(), FailsWith("record was cancelled"));
  EXPECT_EQ(journal(), before + "together");
}

TEST_F(InDriverActors, CancellingASettledFutureChangesNothing) {
  const Future<Text> done = probes().Call(0, Probe::kReverse, TextOf("ab"));
  ASSERT_OK(done.Get());
  done.Cancel();
  EXPECT_EQ(ValueOrThrow(done.WithTimeout(absl::ZeroDuration()).Get()).value(), "ba");
}

TEST_F(InDriverActors, ActorsAreFoundByTheirRoleAndType) {
  NewProbes("wanted");
  const ActorGroup<Probe> found = ValueOrThrow(ThisJob().Find<Probe>("wanted"));
  EXPECT_EQ(ValueOrThrow(found.Call(2, Probe::kReverse, TextOf("ab")).Get()).value(), "ba");
  EXPECT_THAT(ThisJob().Find<Mishaps>("wanted"), FailsWith("is of type 'probe', not 'mishaps'"));
  EXPECT_FALSE(Trio().Create<builtin::TrainedModel>("stillborn", {}).Get().ok());
  EXPECT_TRUE(absl::IsNotFound(ThisJob().Find<builtin::TrainedModel>("stillborn").status()));
}

TEST_F(InDriverActors, ActorsWhoseCreationWasGivenUpAreMadeAllTheSame) {
  std::ignore = probes().Call(0, Probe::kAwaitFile, Gate());
  const auto creation = Trio().Create<Probe>("late", {});
  creation.Cancel();
  EXPECT_TRUE(absl::IsCancelled(creation.Get().status()));
  OpenGate();
  EXPECT_OK(ValueOrThrow(ThisJob().Find<Probe>("late")).Broadcast(Probe::kEcho, Text()).Get());
}

TEST_F(InDriverActors, ThePublicCollectivesTakeNumbersRangesAndTensors) {
  ASSERT_OK(ThisJob().CreateGroup("public", Trio().members()));
  const auto results = ValueOrThrow(probes().Broadcast(Probe::kCollect, TextOf("public")).Get());
  EXPECT_EQ(results[0].value(), "3,5 10,11,12 30 0,1,2 1 word 6");
  EXPECT_EQ(results[1].value(), "3,5 10,11,12 33 10,11,12 2 sent 6");
  EXPECT_EQ(results[2].value(), "3,5 10,11,12 36 20,21,22 0 word 6");
}

TEST_F(InDriverActors, MistakesAreErrorsAndTheJobGoesOn) {
  EXPECT_THAT(probes().Call(3, Probe::kReverse, Text()).Get(),
              FailsWith("no rank 3 in a gang of 3"));
  EXPECT_THAT(probes().Scatter(Probe::kReverse, {Text()}).Get(),
              FailsWith("1 request for 3 ranks"));
  EXPECT_THAT(probes().Call(0, Probe::kUnregistered, Text()).Get(), FailsWith("no such method"));
  EXPECT_THAT(Trio().Create<Probe>("probe", {}).Get(), FailsWith("already has that role"));
  EXPECT_THAT(Trio().Create<builtin::TrainedModel>("policy", {}).Get(),
              FailsWith("no actor type 'trained model'"));
  EXPECT_THAT(ThisJob().Spawn({.name = "other", .program = "test-worker"}),
              FailsWith("reserved no slots"));
  EXPECT_THAT(ThisJob().CreateGroup("wide", TrioRanks(4)), FailsWith("trio/3"));
}

}  // namespace
}  // namespace rankherd
