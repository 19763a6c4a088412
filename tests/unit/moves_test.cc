// Jobs that shrink, grow back and leave drained nodes; and what a large job costs the controller.
#include "controller/core/records.h"
#include "tests/unit/controller_core.h"

namespace rankherd {
namespace {

class ElasticJob : public ControllerCore {
 protected:
  ElasticJob() {
    wire::Submission submission;
    submission.add_reservations()->set_gang("policy");
    submission.mutable_reservations(0)->set_slots(2);
    submission.mutable_reservations(0)->set_shrinks_by(1);
    wire::Submission::Recovery& rules = *submission.mutable_recovery();
    rules.set_max_restarts(3);
    rules.set_movable(true);
    rules.set_grows(true);
    Do(JobSubmitted{"a", submission});
    Spawn(job());
  }

  const JobRecord& job() const { return *ValueOrThrow(FindJob(state_, "a")); }

  // Plays the job's processes until a new driver has started its workers.
  void Restart(const std::vector<std::string>& heard) {
    for (const ProcessId old = job().driver; job().driver == old; Pass(kTickPeriod, heard)) {
      for (const auto& [id, process] : std::map(job().processes)) {
        if (process.dismissed && state_.job_of_process.contains(id)) Exit(id);
      }
    }
    Spawn(job());
    Report(job().driver, [](wire::Report& report) { report.mutable_recovered(); });
  }

  Commands AcceptMove() {
    return Report(job().driver,
                  [](wire::Report& report) { report.mutable_request()->set_move(true); });
  }

  void FinishStep() {
    Report(job().driver, [](wire::Report& report) { report.mutable_note()->mutable_step(); });
  }

  void LoseANode() {
    Do(AgentLeft{AgentOf("n1")});
    Restart({"n0"});
    ASSERT_EQ(job().placement.gangs[0].size(), 1);
  }
};

TEST_F(ElasticJob, ItShrinksAtOnceAndGrowsBackOnlyIfTheSlotIsStillFree) {
  LoseANode();
  Join("n2");
  Pass(kTickPeriod, {"n0", "n2"});
  ASSERT_TRUE(job().recovery.move_offered);
  const JobNumber rival = Submit("b", 1).number;
  EXPECT_OK(FromOutcome(OnlyResponse(AcceptMove()).outcome()));
  EXPECT_FALSE(job().recovery.moving);

  const ProcessId rivals_driver = state_.jobs.at(rival).driver;
  Do(JobCancelled{rival});
  Exit(rivals_driver);
  AcceptMove();
  Restart({"n0", "n2"});
  EXPECT_THAT(job().nodes, ElementsAre("n0", "n2"));
  EXPECT_EQ(job().recovery.incidents.size(), 1);
}

TEST_F(ElasticJob, ItHoldsADrainedNodeUntilItHasFinishedAStepElsewhere) {
  Join("n2");
  Do(NodeDrained{"n0"});
  EXPECT_FALSE(job().recovery.move_offered);
  Do(NodeDrained{.node = "n0", .move = true});
  ASSERT_TRUE(job().recovery.move_offered);
  AcceptMove();
  for (const auto& [id, process] : std::map(job().processes)) {
    if (process.resetting) Report(id, [](wire::Report& report) { report.set_reset_for(1); });
  }
  Restart({"n0", "n1", "n2"});
  EXPECT_THAT(job().nodes, ElementsAre("n1", "n2"));
  EXPECT_TRUE(job().agents.contains("n0"));
  EXPECT_THAT(state_.nodes.at("n0").slots, ElementsAre(job().number));
  FinishStep();
  EXPECT_FALSE(job().agents.contains("n0"));
  EXPECT_THAT(state_.nodes.at("n0").slots, ElementsAre(0));
}

TEST_F(ControllerCore, TheResultOfALargeAllGatherIsSentAndStoredOnce) {
  const JobRecord& job = Submit("a", 2);
  const std::vector<ProcessId> workers = Spawn(job);
  const int64_t epoch = BuildGroup(job);
  const std::string bulk(200'000, 'x');
  Contribute(workers[0], epoch, bulk);
  const Commands commands = Contribute(workers[1], epoch, bulk);
  ASSERT_EQ(commands.to_agents.size(), 2);
  EXPECT_EQ(commands.to_agents[0].command.deliver().response().gathered().data_size(), 2);
  EXPECT_EQ(commands.to_agents[1].command.deliver().source().node(), "n0");
  EXPECT_LT(commands.to_agents[1].command.ByteSizeLong(), 100);
}

TEST_F(ControllerCore, AStepOfALargeJobRewritesNoRecordOfItsWorkers) {
  Join("large", 1000);
  const JobRecord& job = Submit("a", 1000);
  Spawn(job);
  state_.unsaved = {};
  Report(job.driver, [](wire::Report& report) { report.mutable_note()->mutable_step(); });
  const Records changes = RecordsOf(state_, state_.unsaved);
  EXPECT_EQ(changes.parts.size(), 1);
  EXPECT_LT(changes.jobs.at(job.number).value_or(stored::Job()).ByteSizeLong(), 1000);
}

}  // namespace
}  // namespace rankherd
