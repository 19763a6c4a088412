#include "tests/unit/controller_core.h"

namespace rankherd {
namespace {

TEST_F(ControllerCore, AGangIsReadyOnlyWhenItsLastWorkerListens) {
  const std::vector<ProcessId> workers = Spawn(Submit("a", 2));
  EXPECT_THAT(
      Report(workers[1], [](wire::Report& report) { report.set_listening("second"); }).to_agents,
      IsEmpty());
  const Commands commands =
      Report(workers[0], [](wire::Report& report) { report.set_listening("first"); });
  EXPECT_THAT(OnlyResponse(commands).gang_ready().addresses(), ElementsAre("first", "second"));
}

TEST_F(ControllerCore, SlotsPassOnOnlyWhenTheLastProcessIsGone) {
  const JobRecord& first = Submit("first", 2);
  const std::vector<ProcessId> workers = Spawn(first);
  const JobRecord& second = Submit("second", 1);
  EXPECT_EQ(Report(first.driver, [](wire::Report& report) { report.set_succeeded(true); })
                .to_agents.size(),
            3);
  Exit(first.driver, 0);
  Exit(workers[0]);
  EXPECT_EQ(second.state, JobState::kPending);
  Exit(workers[1]);
  EXPECT_EQ(first.state, JobState::kSucceeded);
  EXPECT_EQ(second.state, JobState::kRunning);
}

TEST_F(ControllerCore, ASmallJobPassesALargeOneOnlyOnceAndAnImpossibleOneAlways) {
  const JobRecord& impossible = Submit("impossible", 3);
  EXPECT_EQ(Submit("small", 1).state, JobState::kRunning);
  const JobRecord& large = Submit("large", 2);
  const JobRecord& filler = Submit("filler", 1);
  EXPECT_EQ(filler.state, JobState::kRunning);
  const JobRecord& late = Submit("late", 1);
  Do(JobCancelled{filler.number});
  Exit(filler.driver);
  EXPECT_THAT(impossible.waiting_for, HasSubstr("have 2 in all"));
  EXPECT_THAT(late.waiting_for, HasSubstr("job large"));
  Do(JobCancelled{large.number});
  EXPECT_EQ(late.state, JobState::kRunning);
}

TEST_F(ControllerCore, OnlyAJobThatFitsNowhereRunsOutOfTime) {
  Submit("running", 2);
  const JobRecord& queued = Submit("queued", 2);
  const JobRecord& impossible = Submit("impossible", 3);
  Pass(absl::Seconds(299));
  EXPECT_EQ(impossible.state, JobState::kPending);
  Pass(absl::Seconds(2));
  EXPECT_EQ(impossible.error.value_or(v1::Error()).kind(), v1::Error::UNSCHEDULABLE);
  EXPECT_EQ(queued.state, JobState::kPending);
}

TEST_F(ControllerCore, ASilentNodeGetsNoJobUntilItIsHeardAgain) {
  Pass(absl::Seconds(3), {"n0"});
  const JobRecord& job = Submit("a", 2);
  EXPECT_EQ(job.waiting_for, "2 slots; 1 of 2 are free");
  Pass(absl::Seconds(1));
  EXPECT_EQ(job.state, JobState::kRunning);
}

TEST_F(ControllerCore, ASlotThatItsAgentSetsAsideIsNamedAndNotUsed) {
  wire::AgentMessage news;
  news.mutable_slot()->set_set_aside("GPU 0 still holds 3 GiB");
  Do(FromAgent{AgentOf("n1"), news});
  const JobRecord& job = Submit("a", 2);
  EXPECT_THAT(job.waiting_for, HasSubstr("n1 has 0 slots and 1 set aside"));
  EXPECT_EQ(ValueOrThrow(DescribeCluster(state_, {})).nodes(1).set_aside(0).reason(),
            "GPU 0 still holds 3 GiB");
  news.mutable_slot()->clear_set_aside();
  Do(FromAgent{AgentOf("n1"), news});
  Do(Tick{});
  EXPECT_EQ(job.state, JobState::kRunning);
}

TEST_F(ControllerCore, ACurveOfAnyLengthKeepsItsShapeInFewPoints) {
  const JobRecord& job = Submit("a", 1);
  for (int step = 1; step <= 10'000; ++step) {
    Report(job.driver, [&](wire::Report& report) {
      v1::StepReport& finished = *report.mutable_note()->mutable_step();
      finished.set_step(step);
      finished.add_curves()->set_value(step);
    });
  }
  const v1::Curve& curve = job.history.curves(0);
  EXPECT_EQ(curve.stride(), 32);
  ASSERT_EQ(curve.values_size(), 313);
  for (int i = 0; i < curve.values_size(); ++i)
    EXPECT_NEAR(curve.values(i), (32 * i + 1 + curve.steps(i)) / 2.0, 1e-6);
  EXPECT_EQ(curve.steps(312), 10'000);
}

TEST_F(ControllerCore, ADriverThatFinishesStepsAndNamesNoPhaseIsAskedToSave) {
  wire::Submission submission;
  submission.set_winds_down(true);
  Do(JobSubmitted{"a", submission});
  const JobRecord& job = *ValueOrThrow(FindJob(state_, "a"));
  Report(job.driver,
         [](wire::Report& report) { report.mutable_note()->mutable_step()->set_step(1); });
  const Commands commands = Do(JobCancelled{job.number, /*save=*/true});
  EXPECT_EQ(commands.to_agents.at(0).command.wind_down(), job.driver);
  EXPECT_EQ(job.state, JobState::kRunning);
}

TEST_F(ControllerCore, OldJobsAreForgottenAndTheQueueIsBounded) {
  for (int i = 0; i <= kMaxSettledJobs; ++i)
    Do(JobCancelled{Submit(absl::StrCat("old", i), 3).number});
  EXPECT_THAT(FindJob(state_, "old0"), FailsWith("no job"));
  EXPECT_OK(FindJob(state_, "old1"));

  wire::Submission large;
  large.set_name("large");
  large.set_driver("driver");
  large.set_argument(std::string(kMaxOpenJobBytes / 2, 'x'));
  ASSERT_OK(CheckSubmission(state_, large));
  Do(JobSubmitted{"large", large});
  EXPECT_THAT(CheckSubmission(state_, large), FailsWith("the queue is full"));
}

TEST_F(ControllerCore, BootstrapDataIsRelayedInTheOrderOfTheGroupsRanks) {
  const JobRecord& job = Submit("a", 2);
  const std::vector<ProcessId> workers = Spawn(job);
  const int64_t epoch = BuildGroup(job);
  EXPECT_THAT(Contribute(workers[0], epoch, "from 0").to_agents, IsEmpty());
  const Commands commands = Contribute(workers[1], epoch, "from 1");
  ASSERT_EQ(commands.to_agents.size(), 2);
  for (const auto& [node, command] : commands.to_agents) {
    EXPECT_THAT(command.deliver().response().gathered().data(), ElementsAre("from 1", "from 0"));
  }
}

TEST_F(ControllerCore, AStaleEpochAndAStrangerAreRefused) {
  const JobRecord& job = Submit("a", 2);
  const std::vector<ProcessId> workers = Spawn(job);
  const int64_t old_epoch = BuildGroup(job);
  const int64_t epoch = BuildGroup(job);
  EXPECT_THAT(OnlyResponse(Contribute(workers[0], old_epoch, "")).outcome().message(),
              HasSubstr("stale"));
  EXPECT_THAT(OnlyResponse(Contribute(job.driver, epoch, "")).outcome().message(),
              HasSubstr("not in group"));
}

TEST_F(ControllerCore, AVictimThatReportsFirstIsNotBlamedHoweverLateItsCauseIs) {
  const JobRecord& job = Submit("a", 2);
  const std::vector<ProcessId> workers = Spawn(job);
  Fault(workers[0], absl::UnavailableError("connection reset"));
  Fault(job.driver, absl::UnavailableError("stream broken"));
  Exit(job.driver, 0);
  Pass(absl::Seconds(5), {"n0"});
  Exit(workers[1], SIGSEGV);
  Pass(absl::Seconds(1));
  ASSERT_EQ(errors_, 1);
  const v1::Error error = job.error.value_or(v1::Error());
  EXPECT_EQ(error.summary(), "policy/1 on n1 was killed by SIGSEGV");
  EXPECT_EQ(error.culprits_size(), 1);
  EXPECT_EQ(error.affected_size(), 2);
}

TEST_F(ControllerCore, ABrokenConnectionWithNoCauseBehindItNamesNoCulprit) {
  const JobRecord& job = Submit("a", 2);
  Fault(Spawn(job)[0],
        ToStatus(MakeError(v1::Error::NETWORK_FAULT, "reset"), absl::StatusCode::kUnavailable));
  Pass(absl::Seconds(1));
  EXPECT_EQ(errors_, 1);
  EXPECT_THAT(job.error.value_or(v1::Error()).culprits(), IsEmpty());
}

TEST_F(ControllerCore, AMassCrashKeepsTheRingsOfOnlySomeRanks) {
  Join("large", 200);
  const JobRecord& job = Submit("a", 200);
  wire::ProcessEvent crash;
  crash.mutable_exit()->set_signal(SIGSEGV);
  crash.mutable_exit()->mutable_findings()->add_ring();
  for (const ProcessId worker : Spawn(job)) Tell(worker, crash);
  Pass(absl::Seconds(1), {"large"});
  const v1::Error error = job.error.value_or(v1::Error());
  EXPECT_EQ(error.culprits_size(), 200);
  EXPECT_EQ(error.evidence().fields().at("collectives").struct_value().fields_size(), 64);
}

TEST_F(ControllerCore, OnlyTheSameFailureIsMerged) {
  for (const auto& [second, summary] :
       {std::pair(SIGBUS, "policy/0-1 on n0 and n1: each was killed by SIGBUS"),
        std::pair(SIGABRT, "policy/0 on n0 was killed by SIGBUS")}) {
    const JobRecord& job = Submit(summary, 2);
    const std::vector<ProcessId> workers = Spawn(job);
    Exit(workers[0], SIGBUS);
    Exit(workers[1], second);
    Pass(absl::Seconds(1));
    EXPECT_EQ(job.error.value_or(v1::Error()).summary(), summary);
    Exit(job.driver);
  }
}

TEST_F(ControllerCore, ALostNodeFailsAJobThatHasOnlyReservedASlotThere) {
  const JobRecord& job = Submit("a", 2);
  Do(AgentLeft{AgentOf("n1")});
  Pass(absl::Seconds(1), {"n0"});
  EXPECT_EQ(job.error.value_or(v1::Error()).kind(), v1::Error::NODE_LOST);
}

TEST_F(ControllerCore, AJobWithoutSlotsMovesToAnotherNodeAndWaitsForOneOnlySoLong) {
  wire::Submission submission;
  submission.mutable_recovery()->set_max_restarts(2);
  submission.mutable_timeouts()->mutable_schedule()->set_seconds(3);
  Do(JobSubmitted{"a", submission});
  const JobRecord& job = *ValueOrThrow(FindJob(state_, "a"));
  Do(AgentLeft{AgentOf("n0")});
  Pass(absl::Seconds(1), {"n1"});
  EXPECT_EQ(job.processes.at(job.driver).seat.node, "n1");
  Do(AgentLeft{AgentOf("n1")});
  Pass(absl::Seconds(1), {});
  EXPECT_EQ(job.waiting_for, "a node (n0 and n1: each is lost)");
  Pass(absl::Seconds(3), {});
  EXPECT_EQ(job.error.value_or(v1::Error()).kind(), v1::Error::UNSCHEDULABLE);
}

TEST_F(ControllerCore, AnAgentThatWasReplacedIsNotHeard) {
  const AgentId old_agent = AgentOf("n1");
  Pass(absl::Seconds(3), {"n0"});
  Join("n1");
  const JobRecord& job = Submit("a", 2);
  wire::AgentMessage message;
  message.mutable_event()->set_process(Spawn(job)[1]);
  message.mutable_event()->mutable_exit()->set_signal(SIGKILL);
  Do(FromAgent{old_agent, message});
  Do(AgentLeft{old_agent});
  Pass(absl::Seconds(1));
  EXPECT_EQ(job.state, JobState::kRunning);
}

TEST_F(ControllerCore, TimeInWhichItDidNotRunCountsAgainstNoNode) {
  const JobRecord& job = Submit("a", 2, /*node_timeout=*/3);
  now_ += absl::Hours(1);
  Pass(absl::Seconds(2), {});
  EXPECT_EQ(job.state, JobState::kRunning);
  Pass(absl::Seconds(2), {"n0"});
  EXPECT_EQ(job.error.value_or(v1::Error()).kind(), v1::Error::NODE_LOST);
}

TEST_F(ControllerCore, AProcessThatCannotBeKilledKeepsItsSlotButNotItsJob) {
  const JobRecord& job = Submit("a", 2);
  const std::vector<ProcessId> workers = Spawn(job);
  const JobRecord& next = Submit("b", 2);
  Do(JobCancelled{job.number});
  Exit(job.driver);
  Exit(workers[0]);
  Pass(absl::Seconds(31));
  EXPECT_TRUE(job.settled());
  EXPECT_EQ(next.state, JobState::kPending);
  EXPECT_THAT(ValueOrThrow(DescribeCluster(state_, {})).nodes(1).set_aside(0).reason(),
              HasSubstr("of job a has not ended"));
  Exit(workers[1]);
  EXPECT_EQ(next.state, JobState::kRunning);
}

}  // namespace
}  // namespace rankherd
