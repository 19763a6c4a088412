#include "tests/cluster/jobs.h"

#include "common/os/process.h"
#include "tests/cluster/test_actors.h"

namespace rankherd {
namespace {

TEST_F(Jobs, ADriverPassesTheActorAndCollectiveTests) {
  EXPECT_THAT(RunInDriver(GetEnv("RANKHERD_DRIVER_TESTS").value_or("InDriver*")),
              testing::IsEmpty());
}

class WideJobs : public Jobs {
 protected:
  WideJobs() : Jobs(kWideGang, kWideSize) {}
};

TEST_F(WideJobs, ADriverPassesTheTestsOfSharding) {
  EXPECT_THAT(RunInDriver(GetEnv("RANKHERD_MESH_TESTS").value_or("InMesh*")), testing::IsEmpty());
}

class JobsOnTwoNodes : public Jobs {
 protected:
  JobsOnTwoNodes() : Jobs("trio", kTrioSize, /*slots_elsewhere=*/1) {}
};

TEST_F(JobsOnTwoNodes, ALargeBootstrapResultTravelsFromAgentToAgent) {
  const auto other = ValueOrThrow(Subprocess::Start(
      {.argv = {ProgramFolder() / "rankherd", "agent", "--name=other", "--slots=1", "--controller",
                cluster_->address(), "--state", folder_.path() / "other"}}));
  RunToSuccess("gather");
}

void CrashAWorker() {
  const auto probes = ValueOrThrow(Trio().Create<Probe>("probe", {}).Get());
  ValueOrThrow(probes.Call(0, Probe::kMisbehave, TextOf("exit")).Get());
}

TEST(InCrash, InCases) {
  for (const char* name : {"first", "second"}) RunCase(name, CrashAWorker);
}

TEST(InCrash, OutsideACase) { CrashAWorker(); }

TEST(InCrash, WithAFailure) { FAIL(); }

TEST_F(Jobs, ACrashHidesNoLaterCaseOrTest) {
  using testing::StartsWith;
  EXPECT_THAT(
      RunInDriver("InCrash*"),
      ElementsAre(StartsWith("InCrash.InCases: first: "), StartsWith("InCrash.InCases: second: "),
                  StartsWith("InCrash.OutsideACase: "), HasSubstr(kTestsFailed)));
}

TEST_F(Jobs, AConstructorThatThrowsIsBlamedAndNotThoseWhoWaitForIt) {
  const v1::Error error = RunToError("constructor:throw", v1::Error::ACTOR_EXCEPTION, {"probe/1"});
  EXPECT_EQ(error.summary(), "probe/1 failed in create: no probe today");
  EXPECT_THAT(EvidenceText(error, "stack"), HasSubstr("ProbeActor::Create"));
}

TEST_F(Jobs, AnExceptionEndsTheJobEvenIfNobodyWaitsForThatCall) {
  const v1::Error error = RunToError("rank 2:throw", v1::Error::ACTOR_EXCEPTION, {"probe/2"});
  EXPECT_THAT(error.summary(), HasSubstr("shapes cannot be multiplied"));
  EXPECT_EQ(EvidenceText(error, "method"), "\"misbehave\"");
  EXPECT_THAT(EvidenceText(error, "stack"), testing::ContainsRegex("mm.*ProbeActor::Misbehave"));
}

TEST_F(Jobs, AnExitHasItsCodeAndItsLastWords) {
  const v1::Error error = RunToError("rank 2:exit", v1::Error::WORKER_CRASHED, {"probe/2"});
  EXPECT_EQ(EvidenceText(error, "exit_code"), "7");
  EXPECT_THAT(EvidenceText(error, "log_tail"), HasSubstr("last words"));
}

TEST_F(Jobs, AStackThatOverflowsIsStillShown) {
  const v1::Error error = RunToError("rank 2:overflow", v1::Error::WORKER_CRASHED, {"probe/2"});
  EXPECT_THAT(EvidenceText(error, "stack"), HasSubstr("ProbeActor::Recurse"));
}

TEST_F(Jobs, TheSameErrorOnAllRanksIsOneError) {
  const v1::Error error =
      RunToError("all ranks:refuse", v1::Error::ACTOR_EXCEPTION, {"probe/0", "probe/1", "probe/2"});
  EXPECT_THAT(error.summary(),
              HasSubstr("probe/0-2 on local: each failed in misbehave: no file on device"));
}

TEST_F(Jobs, ADriverThatThrowsIsBlamed) {
  EXPECT_EQ(RunToError("driver throws", v1::Error::ACTOR_EXCEPTION, {"driver/0"}).summary(),
            "driver/0 failed: no plan");
}

TEST_F(Jobs, GangsShareAReservationAndEachHasItsOwnLimitOfRestarts) {
  const v1::Error error = RunToError("two gangs", v1::Error::WORKER_CRASHED, {"others/1"});
  EXPECT_THAT(
      error.hint(),
      HasSubstr("1 restart without getting any further, which is the max_restarts of gang 'rest'"));
  // Their workers have outlived the first fault, which did not count against them.
  EXPECT_THAT(LogOf("driver/0"), AllOf(HasSubstr("2 others have xx after first"),
                                       HasSubstr("2 others have x after others")));
}

TEST_F(Jobs, AProgramThatIsOnlyADriverIsRefusedAsAWorker) {
  const v1::Error error = RunToError("driver as worker", v1::Error::INVALID_JOB, {});
  EXPECT_THAT(error.summary(), HasSubstr("is only a driver, and gang 'trio' needs a worker"));
}

TEST_F(Jobs, AProgramThatIsMissingIsNamed) {
  EXPECT_THAT(Run("no program").error().summary(), HasSubstr("no-such-worker: No such file"));
}

}  // namespace
}  // namespace rankherd
