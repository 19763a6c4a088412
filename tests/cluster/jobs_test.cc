#include <iostream>

#include "absl/time/clock.h"
#include "cli/controller_client.h"
#include "cli/local_cluster.h"
#include "common/rpc.h"
#include "tests/cluster/harness.h"
#include "tests/cluster/test_actors.h"
#include "tests/support/testing.h"

namespace rankherd {

absl::Status RunScenario(const std::string& name) {
  if (name == "suite")
    return RUN_ALL_TESTS() == 0 ? absl::OkStatus() : absl::InternalError("tests failed");
  if (name == "driver throws") throw std::logic_error("no plan");
  if (name == "no program")
    return ThisJob().Spawn({.name = "trio", .program = "no-such-worker"}).status();
  if (name == "constructor throws") {
    RH_TRY(ThisJob().CreateGroup("all", TrioRanks(kTrioSize)));
    return Trio().Create<Probe>("probe", TextOf("throw")).Get().status();
  }
  // The driver waits for rank 0 for ever, and never looks at what rank 2 does.
  RH_ASSIGN(const ActorGroup<Probe> probes, Trio().Create<Probe>("probe", {}).Get());
  std::ignore = probes.Call(2, Probe::kThrow, Text());
  return probes.Call(0, Probe::kAwaitFile, TextOf("/never")).Get().status();
}

namespace {

class Jobs : public testing::Test {
 protected:
  v1::JobStatus Run(const std::string& scenario) {
    wire::Submission submission;
    submission.set_name(scenario);
    submission.set_driver("cluster_tests");
    submission.set_argument(scenario);
    submission.add_reservations()->set_gang("trio");
    submission.mutable_reservations(0)->set_slots(kTrioSize);
    (*submission.mutable_env())["TMPDIR"] = folder_.path();
    const std::string id = ValueOrThrow(client_.Submit(submission));

    wire::JobUpdate update;
    for (const absl::Time give_up = absl::Now() + absl::Minutes(5);
         !update.settled() && absl::Now() < give_up;) {
      update = ValueOrThrow(client_.Watch(id, update.next_note()));
    }
    return update.status();
  }

  static std::string OnlyCulprit(const v1::Error& error) {
    if (error.culprits_size() != 1) return error.DebugString();
    EXPECT_GT(error.culprits(0).pid(), 0);
    return absl::StrCat(error.culprits(0).role(), "/", error.culprits(0).rank());
  }

  const TemporaryFolder folder_;
  const std::unique_ptr<LocalCluster> cluster_ = ValueOrThrow(LocalCluster::Start({
      .folder = folder_.path(),
      .controller_flags = {"--listen", "127.0.0.1:0"},
      .agent_flags = {"--slots", absl::StrCat(kTrioSize), "--share-gpus"},
  }));
  const ControllerClient client_ = ValueOrThrow(ControllerClient::For(cluster_->address()));
};

TEST_F(Jobs, ADriverPassesTheActorAndCollectiveTests) {
  const v1::JobStatus job = Run("suite");
  std::cout << ValueOrThrow(client_.ReadLog(job.id(), "driver/0", 0));
  EXPECT_EQ(job.state(), "SUCCEEDED") << job.error().DebugString();
}

TEST_F(Jobs, AConstructorThatThrowsIsBlamedAndNotThoseWhoWaitForIt) {
  const v1::Error error = Run("constructor throws").error();
  EXPECT_EQ(error.kind(), v1::Error::ACTOR_EXCEPTION);
  EXPECT_EQ(error.summary(), "probe/1 failed in create: no probe today");
  EXPECT_EQ(OnlyCulprit(error), "probe/1");
}

TEST_F(Jobs, AnExceptionEndsTheJobEvenIfNobodyWaitsForThatCall) {
  const v1::Error error = Run("method throws").error();
  EXPECT_EQ(error.kind(), v1::Error::ACTOR_EXCEPTION);
  EXPECT_THAT(error.summary(), HasSubstr("shapes cannot be multiplied"));
  EXPECT_EQ(OnlyCulprit(error), "probe/2");
}

TEST_F(Jobs, ADriverThatThrowsIsBlamed) {
  const v1::Error error = Run("driver throws").error();
  EXPECT_EQ(error.summary(), "driver/0 failed: no plan");
  EXPECT_EQ(OnlyCulprit(error), "driver/0");
}

TEST_F(Jobs, AProgramThatIsMissingIsNamed) {
  EXPECT_THAT(Run("no program").error().summary(), HasSubstr("no-such-worker: No such file"));
}

TEST_F(Jobs, EveryCallToTheControllerNeedsTheToken) {
  const auto stub = wire::Controller::NewStub(OpenChannel(cluster_->address()));
  for (const std::string token : {"", "wrong"}) {
    const auto code = [&](auto method, auto reply) {
      grpc::ClientContext context;
      if (!token.empty()) PresentToken(context, token);
      return (*stub.*method)(&context, {}, &reply).error_code();
    };
    using Stub = wire::Controller::Stub;
    EXPECT_THAT(
        (std::array{code(&Stub::Submit, wire::JobId()),
                    code(&Stub::Cancel, google::protobuf::Empty()),
                    code(&Stub::Status, v1::ClusterStatus()), code(&Stub::Watch, wire::JobUpdate()),
                    code(&Stub::ReadLog, wire::LogChunk())}),
        testing::Each(grpc::StatusCode::UNAUTHENTICATED));
  }
}

}  // namespace
}  // namespace rankherd
