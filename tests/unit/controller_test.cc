#include <csignal>
#include <set>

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
    Do(NodeJoined{offer});
  }

  const JobRecord& Submit(const std::string& id, int slots) {
    wire::Submission submission;
    submission.set_name(id);
    submission.add_reservations()->set_gang("policy");
    submission.mutable_reservations(0)->set_slots(slots);
    Do(JobSubmitted{id, submission});
    return *ValueOrThrow(FindJob(state_, id));
  }

  template <class Fill>
  Commands Report(ProcessId process, Fill fill) {
    wire::ProcessEvent event;
    event.set_process(process);
    fill(*event.mutable_report());
    return Do(event);
  }

  Commands Exit(ProcessId process, int signal = SIGKILL) {
    wire::ProcessEvent event;
    event.set_process(process);
    event.mutable_exit()->set_signal(signal);
    return Do(event);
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

TEST_F(ControllerCore, AVictimThatReportsFirstIsNotBlamed) {
  const JobRecord& job = Submit("a", 2);
  const std::vector<ProcessId> workers = Spawn(job);
  EXPECT_THAT(Fault(workers[0], absl::UnavailableError("connection reset")).errors, IsEmpty());
  EXPECT_THAT(Fault(job.driver, absl::UnavailableError("stream broken")).errors, IsEmpty());
  EXPECT_THAT(Exit(job.driver, 0).errors, IsEmpty());
  const Commands commands = Exit(workers[1], SIGSEGV);
  ASSERT_EQ(commands.errors.size(), 1);
  const v1::Error& error = commands.errors[0].error;
  EXPECT_EQ(error.kind(), v1::Error::WORKER_CRASHED);
  ASSERT_EQ(error.culprits_size(), 1);
  EXPECT_EQ(error.culprits(0).rank(), 1);
  EXPECT_EQ(error.culprits(0).node(), "n1");
  EXPECT_EQ(error.affected_size(), 2);

  now_ += kSuspicionGrace;
  EXPECT_THAT(Do(Tick{}).errors, IsEmpty());
  EXPECT_THAT(Exit(workers[0]).errors, IsEmpty());
}

TEST_F(ControllerCore, ASuspicionWithNoCauseBehindItEndsTheJob) {
  const JobRecord& job = Submit("a", 2);
  Fault(Spawn(job)[0], absl::UnavailableError("connection reset"));
  EXPECT_THAT(Do(Tick{}).errors, IsEmpty());
  now_ += kSuspicionGrace;
  EXPECT_EQ(Do(Tick{}).errors.size(), 1);
  EXPECT_EQ(job.state, JobState::kFailed);
}

TEST_F(ControllerCore, ALostNodeFailsAJobThatHasOnlyReservedASlotThere) {
  const JobRecord& job = Submit("a", 2);
  Do(NodeLost{"n1"});
  EXPECT_EQ(job.error.value_or(v1::Error()).kind(), v1::Error::NODE_LOST);
}

TEST_F(ControllerCore, UnderRandomEventsNoSlotIsSharedAndEveryJobEndsWithOneErrorAtMost) {
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    state_ = {};
    Join("n0");
    Join("n1");
    const auto disturb = [&](JobRecord& job) {
      const ProcessId process = job.driver + dice.Roll(0, 3);  // Perhaps dead, or another job's.
      const std::string node = absl::StrCat("n", dice.Roll(0, 1));
      switch (dice.Roll(0, 6)) {
        case 0:
          Do(JobCancelled{job.number});
          break;
        case 1:
          Fault(process,
                dice.Roll(0, 1) == 0 ? absl::UnavailableError("") : absl::InternalError(""));
          break;
        case 2:
          Do(NodeLost{node});
          Join(node);
          break;
        case 3:
        case 4:
          if (job.state == JobState::kRunning && !job.processes.at(job.driver).gone) Spawn(job);
          break;
        default:
          Exit(process);
      }
    };
    for (int i = 0; i < 60; ++i) {
      if (i % 5 == 0) Submit(absl::StrCat("job", i), dice.Roll(1, 2));
      disturb(std::next(state_.jobs.begin(), dice.Roll(0, i / 5))->second);
      std::set<std::string> occupied;
      for (const auto& [id, number] : state_.job_of_process) {
        const Seat& seat = state_.jobs.at(number).processes.at(id).seat;
        if (seat.slot >= 0) {
          ASSERT_TRUE(occupied.insert(seat.node).second);
        }
      }
    }
    // Time passes, and every process ends, also those of the jobs that start meanwhile.
    while (true) {
      now_ += kSuspicionGrace;
      Do(Tick{});
      if (state_.job_of_process.empty()) break;
      Exit(state_.job_of_process.begin()->first);
    }
    for (const auto& [number, job] : state_.jobs) {
      EXPECT_TRUE(job.settled()) << job.id;
      EXPECT_EQ(job.error.has_value(), job.state == JobState::kFailed);
    }
  }
}

}  // namespace
}  // namespace rankherd
