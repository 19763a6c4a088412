#include "common/log.h"
#include "common/os/socket_link.h"
#include "common/os/subprocess.h"
#include "common/random.h"
#include "common/rpc/address.h"
#include "common/rpc/batching.h"
#include "common/rpc/framing.h"
#include "common/rpc/token.h"
#include "common/text.h"
#include "rankherd/wire/control.pb.h"
#include "tests/support/dice.h"
#include "tests/support/testing.h"

namespace rankherd {
namespace {

TEST(Framing, AnyMessagesArriveWholeAndInOrderInBoundedFrames) {
  constexpr size_t kLimit = 64;
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    std::vector<Envelope> sent(dice.Roll(1, 20));
    for (size_t i = 0; i < sent.size(); ++i) {
      std::string payload(dice.Roll(0, 1) * dice.Roll(0, 300), '\0');
      for (char& byte : payload) byte = static_cast<char>(dice.Roll(0, 255));
      sent[i].header.set_id(static_cast<int64_t>(i));
      sent[i].payload = std::make_shared<std::string>(payload);
    }
    FrameReader reader;
    std::vector<Envelope> received;
    const auto read = [&](const wire::Frame& frame) {
      EXPECT_LE(frame.ByteSizeLong(), 2 * kLimit + 8);
      for (Envelope& envelope : reader.Read(frame)) received.push_back(std::move(envelope));
    };
    WriteFrames(sent, read, kLimit);
    ASSERT_EQ(received.size(), sent.size());
    for (size_t i = 0; i < sent.size(); ++i) {
      EXPECT_EQ(received[i].header.id(), sent[i].header.id());
      EXPECT_EQ(*received[i].payload, *sent[i].payload);
    }
  }
}

TEST(Framing, SmallMessagesShareAFrame) {
  int frames = 0;
  WriteFrames(std::vector<Envelope>(100, {{}, std::make_shared<std::string>("small")}),
              [&](const wire::Frame&) { ++frames; });
  EXPECT_EQ(frames, 1);
}

TEST(SocketLink, DeliversWhatWasSentBeforeThePeerClosed) {
  auto [ours, other_end] = ValueOrThrow(SocketLink::Pair());
  ASSERT_OK(SocketLink(std::move(other_end)).Send("last words"));
  EXPECT_EQ(ValueOrThrow(ours.Receive()), "last words");
  EXPECT_TRUE(absl::IsUnavailable(ours.Receive().status()));
  EXPECT_TRUE(absl::IsUnavailable(ours.Send("anyone there?")));
}

TEST(Subprocess, TellsExitCodesFromSignals) {
  const auto outcome = [](const std::string& script) {
    const Subprocess::Options options = {.argv = {"/bin/sh", "-c", script}, .env = {{"CODE", "7"}}};
    return ValueOrThrow(Subprocess::Start(options))->Wait().Describe();
  };
  EXPECT_EQ(outcome("exit $CODE"), "exited with code 7");
  EXPECT_EQ(outcome("kill -TERM $$"), "was killed by SIGTERM");
}

TEST(Subprocess, NamesAProgramThatCannotBeStarted) {
  EXPECT_THAT(Subprocess::Start({.argv = {"/no/such/program"}}),
              FailsWith("/no/such/program: No such file"));
}

TEST(Address, ReadsNamesAndBothKindsOfNumber) {
  EXPECT_EQ(ValueOrThrow(Address::Parse("head:7470")).host, "head");
  EXPECT_EQ(ValueOrThrow(Address::Parse(":80")).ToString(), "127.0.0.1:80");
  EXPECT_EQ(ValueOrThrow(Address::Parse("[::1]:80")).ToString(), "[::1]:80");
  for (const char* text : {"head", "head:http", "head:65536"})
    EXPECT_THAT(Address::Parse(text), FailsWith("HOST:PORT"));
  EXPECT_TRUE(IsLoopback("127.0.0.2"));
  EXPECT_FALSE(IsLoopback("0.0.0.0"));
}

TEST(Token, OnlyTheWholeTokenAuthorizes) {
  EXPECT_TRUE(Authorizes("Bearer secret", "secret"));
  for (const char* header : {"", "secret", "Bearer secre", "Bearer secreT", "Bearer secrets"}) {
    EXPECT_FALSE(Authorizes(header, "secret")) << header;
  }
}

TEST(Text, BytesThatAreNotUtf8AreReplaced) { EXPECT_EQ(ValidUtf8("é\xff!\xc3"), "é\uFFFD!\uFFFD"); }

TEST(Text, TerminalControlsAreEscaped) {
  EXPECT_EQ(Printable("a\x1b[2J\r\tb\n"), "a\\x1b[2J\tb\n");
}

TEST(Random, BitsAreThoseOfSplitMix64) {
  // The first output of the reference generator, seeded with 0.
  EXPECT_EQ(RandomBits({0}), 0xe220a8397b1dcdaf);
  EXPECT_NE(RandomBits({1, 2}), RandomBits({2, 1}));
}

TEST(Status, AStructuredErrorSurvivesTheWire) {
  const absl::Status sent = ToStatus(MakeError(v1::Error::REWARD_FAILED, "it broke", "mend it"));
  const v1::Error error = ErrorIn(FromOutcome(ToOutcome(sent))).value_or(v1::Error());
  EXPECT_EQ(error.kind(), v1::Error::REWARD_FAILED);
  EXPECT_EQ(error.hint(), "mend it");
}

TEST(Log, AnEntryBeyondGlogsLimitIsWrittenWhole) {
  const std::string message = std::string(100000, 'x') + "end";
  testing::internal::CaptureStderr();
  RH_LOG(kError, message);
  EXPECT_TRUE(testing::internal::GetCapturedStderr().ends_with(message + "\n"));
}

TEST(Batching, DeliversAllMessagesInOrderInBoundedBatchesOfNumberedOnes) {
  Dice dice(1);
  std::deque<wire::AgentCommand> queue(2000);
  std::vector<std::string> sent;
  for (wire::AgentCommand& command : queue) {
    command.set_number(dice.Roll(0, 20));
    command.set_forget_job(std::string(dice.Roll(0, 9) == 0 ? dice.Roll(0, 100'000) : 10, 'x'));
    sent.push_back(command.SerializeAsString());
  }
  std::vector<std::string> received;
  size_t writes = 0;
  for (; !queue.empty(); queue.pop_front(), ++writes) {
    BatchFront(queue);
    const bool is_batch = !queue.front().batch().empty();
    size_t bytes = 0;
    Unbatch(queue.front(), [&](const wire::AgentCommand& part) {
      EXPECT_TRUE(!is_batch || part.number() != 0);
      bytes += received.emplace_back(part.SerializeAsString()).size();
    });
    EXPECT_TRUE(!is_batch || bytes <= kMaxBatchBytes);
  }
  EXPECT_TRUE(received == sent);
  EXPECT_LT(writes, sent.size() / 3);
}

}  // namespace
}  // namespace rankherd
