#include <csignal>

#include "controller/core.h"
#include "controller/views.h"
#include "tests/support/testing.h"

namespace rankherd {
namespace {

// Plays the agents and the processes of a cluster of two nodes with one slot each.
class ControllerCore : public testing::Test {
 protected:
  ControllerCore() {
    Join("n0");
    Join("n1");
  }

  Commands Do(const Event& event) { return Apply(state_, event, now_); }

  void Join(const std::string& name) {
    wire::NodeOffer offer;
    offer.set_name(name);
    offer.set_slots(1);
    ThrowIfError(CheckOffer(state_, offer));
    Do(NodeJoined{offer, ++incarnations_});
  }

  AgentId AgentOf(const std::string& node) const {
    return {node, state_.nodes.at(node).incarnation};
  }

  Commands Tell(ProcessId process, wire::ProcessEvent event) {
    const std::string& node =
        state_.jobs.at(state_.job_of_process.at(process)).processes.at(process).seat.node;
    event.set_process(process);
    wire::AgentMessage message;
    *message.mutable_event() = std::move(event);
    return Do(FromAgent{AgentOf(node), message});
  }

  // The nodes in `heard` answer all that they are asked, and have found nothing.
  void Pass(absl::Duration time, const std::vector<std::string>& heard = {"n0", "n1"}) {
    for (const absl::Time end = now_ + time; now_ < end; now_ += kTickPeriod) {
      const Commands commands = Do(Tick{});
      errors_ += std::ssize(commands.errors);
      for (const std::string& node : heard) {
        wire::AgentMessage message;
        for (const auto& [agent, command] : commands.to_agents) {
          if (agent.node == node) message.mutable_findings()->set_id(command.examine().id());
        }
        Do(FromAgent{AgentOf(node), message});
      }
    }
  }

  const JobRecord& Submit(const std::string& id, int slots, int node_timeout = 0) {
    wire::Submission submission;
    submission.mutable_timeouts()->mutable_node()->set_seconds(node_timeout);
    submission.set_name(id);
    submission.add_reservations()->set_gang("policy");
    submission.mutable_reservations(0)->set_slots(slots);
    Do(JobSubmitted{id, submission});
    return *ValueOrThrow(FindJob(state_, id));
  }

  template <class Fill>
  Commands Report(ProcessId process, Fill fill) {
    wire::ProcessEvent event;
    fill(*event.mutable_report());
    return Tell(process, event);
  }

  void Exit(ProcessId process, int signal = SIGKILL) {
    wire::ProcessEvent event;
    event.mutable_exit()->set_signal(signal);
    Tell(process, event);
    event.set_reaped(true);
    Tell(process, event);
  }

  Commands Fault(ProcessId process, const absl::Status& status) {
    return Report(process,
                  [&](wire::Report& report) { *report.mutable_fault() = ToOutcome(status); });
  }

  // Returns the workers, by rank.
  std::vector<ProcessId> Spawn(const JobRecord& job) {
    Report(job.driver, [](wire::Report& report) { report.set_error_file("errors.jsonl"); });
    Report(job.driver, [](wire::Report& report) {
      report.mutable_request()->mutable_spawn_gang()->set_name("policy");
    });
    return job.gangs.at("policy").processes;
  }

  // Returns the group's epoch.
  int64_t BuildGroup(const JobRecord& job) {
    Report(job.driver, [](wire::Report& report) {
      wire::CreateGroup& group = *report.mutable_request()->mutable_create_group();
      group.set_name("dp");
      for (const int rank : {1, 0}) {
        group.add_members()->set_gang("policy");
        group.mutable_members()->rbegin()->set_rank(rank);
      }
    });
    return job.groups.at("dp").epoch;
  }

  Commands Contribute(ProcessId process, int64_t epoch, const std::string& data) {
    return Report(process, [&](wire::Report& report) {
      wire::Contribution& part = *report.mutable_request()->mutable_contribution();
      part.set_group("dp");
      part.set_epoch(epoch);
      part.set_data(data);
    });
  }

  static const wire::Response& OnlyResponse(const Commands& commands) {
    EXPECT_EQ(commands.to_agents.size(), 1);
    return commands.to_agents.at(0).command.deliver().response();
  }

  ClusterState state_;
  int64_t incarnations_ = 0;
  int64_t errors_ = 0;
  absl::Time now_ = absl::FromUnixSeconds(1000);
};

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

TEST_F(ControllerCore, ASmallJobWaitsBehindALargeOneButNotBehindAnImpossibleOne) {
  const JobRecord& impossible = Submit("impossible", 3);
  EXPECT_EQ(Submit("small", 1).state, JobState::kRunning);
  const JobRecord& large = Submit("large", 2);
  const JobRecord& late = Submit("late", 1);
  EXPECT_THAT(impossible.waiting_for, HasSubstr("have 2 in all"));
  EXPECT_THAT(late.waiting_for, HasSubstr("job large"));
  Do(JobCancelled{large.number});
  EXPECT_EQ(late.state, JobState::kRunning);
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
  Do(AgentDisconnected{AgentOf("n1")});
  Pass(absl::Seconds(1), {"n0"});
  EXPECT_EQ(job.error.value_or(v1::Error()).kind(), v1::Error::NODE_LOST);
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
  Do(AgentDisconnected{old_agent});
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
  Exit(workers[1]);
  EXPECT_EQ(next.state, JobState::kRunning);
}

}  // namespace
}  // namespace rankherd
