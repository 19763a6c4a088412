// A fixture that drives the controller's state machine by hand.
#pragma once

#include <csignal>

#include "controller/core/core.h"
#include "controller/core/views.h"
#include "tests/support/testing.h"

namespace rankherd {

// Plays the agents and the processes of a cluster of two nodes with one slot each.
class ControllerCore : public testing::Test {
 protected:
  ControllerCore() {
    Join("n0");
    Join("n1");
  }

  Commands Do(const Event& event) { return Apply(state_, event, now_); }

  void Join(const std::string& name, int slots = 1) {
    wire::NodeOffer offer;
    offer.set_name(name);
    offer.set_slots(slots);
    offer.set_incarnation(++incarnations_);
    ThrowIfError(CheckOffer(state_, offer));
    Do(NodeJoined{offer});
  }

  AgentId AgentOf(const std::string& node) const {
    return {node, state_.nodes.at(node).incarnation()};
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
    Do(Tick{});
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
      wire::CreateGroup& group = *report.mutable_request()->mutable_create_groups()->add_groups();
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

}  // namespace rankherd
