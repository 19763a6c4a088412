#include "tests/support/simulated_node.h"

#include <array>

#include "absl/strings/str_format.h"
#include "agent/load_monitor.h"
#include "common/rpc/batching.h"
#include "common/version.h"

namespace rankherd {
namespace {

// The bytes that a rank gives to each all-gather of a group on GPUs: the length of its UCX address,
// the address, and NCCL's unique id, which only the first rank has.
constexpr std::array kContributionBytes = {8, 400, 128};
constexpr int kRequestsOfAGroup = 1 + kContributionBytes.size();

// Returns the name of each group of a rank, with the rank's index in it.
std::array<std::pair<std::string, int>, 3> GroupsOfRank(int rank, int tp) {
  return {{{absl::StrCat("policy.tp.", rank / tp), rank % tp},
           {absl::StrCat("policy.dp.", rank % tp), rank / tp},
           {"policy.all", rank}}};
}

}  // namespace

// All of it is under its node's mutex.
class SimulatedNode::Stream final
    : public grpc::ClientBidiReactor<wire::AgentMessage, wire::AgentCommand> {
 public:
  Stream(SimulatedNode& node, const std::string& controller)
      : node_(node), stub_(wire::Controller::NewStub(OpenChannel(controller))) {
    PresentToken(context_, node.cluster_.token);
    context_.set_wait_for_ready(true);
    stub_->async()->Attach(&context_, this);
    AddHold();  // Writes come from outside, until the read fails.
    StartRead(&command_);
    StartCall();
  }

  void Write(wire::AgentMessage message) {
    outgoing_.push_back(std::move(message));
    if (outgoing_.size() == 1) StartWrite(&outgoing_.front());
  }

 private:
  void OnReadDone(bool ok) override {
    {
      const absl::MutexLock lock(node_.mutex_);
      if (ok)
        Unbatch(command_, [&](const wire::AgentCommand& part) {
          node_.mutex_.AssertHeld();
          node_.Obey(part);
        });
      if (!ok && node_.stream_ == this) node_.stream_ = nullptr;
    }
    ok ? StartRead(&command_) : RemoveHold();
  }

  void OnWriteDone(bool ok) override {
    const absl::MutexLock lock(node_.mutex_);
    if (!ok) return;
    outgoing_.pop_front();
    BatchFront(outgoing_);
    if (!outgoing_.empty()) StartWrite(&outgoing_.front());
  }

  void OnDone(const grpc::Status& /*status*/) override { delete this; }

  SimulatedNode& node_;
  const std::unique_ptr<wire::Controller::Stub> stub_;
  grpc::ClientContext context_;
  wire::AgentCommand command_;
  std::deque<wire::AgentMessage> outgoing_;
};

SimulatedNode::SimulatedNode(int index, SimulatedCluster& cluster) : cluster_(cluster) {
  offer_.set_protocol(kProtocolVersion);
  offer_.set_name(absl::StrFormat("gpu-%04d", index));
  offer_.set_incarnation(index + 1);
  offer_.set_slots(cluster.slots);
  offer_.set_device("cuda");
  offer_.set_host(absl::StrCat("10.0.", index / 250, ".", index % 250 + 1));
  (*offer_.mutable_labels())["rack"] = absl::StrCat(index / 16);
}

void SimulatedNode::Connect(const std::string& controller) {
  const absl::MutexLock lock(mutex_);
  stream_ = new Stream(*this, controller);
  wire::AgentMessage first;
  *first.mutable_offer() = offer_;
  *first.mutable_offer()->mutable_receipt() = link_.Receipt();
  stream_->Write(std::move(first));
  for (const wire::AgentMessage& again : link_.unconfirmed()) stream_->Write(again);
}

void SimulatedNode::Beat() {
  const absl::MutexLock lock(mutex_);
  if (stream_ == nullptr) return;
  ++beats_;
  for (wire::Vitals& vitals : *heartbeat_.mutable_processes()) {
    vitals.set_serial(beats_);
    vitals.set_running_ms(beats_ * 250);
  }
  wire::AgentMessage message;
  wire::Heartbeat& heartbeat = *message.mutable_heartbeat() = heartbeat_;
  *heartbeat.mutable_receipt() = link_.Receipt();
  if (beats_ % 4 == 1) {
    v1::NodeLoad& load = *heartbeat.mutable_load()->mutable_node();
    load.set_cores(128);
    load.set_cpu_utilization(0.3);
    load.set_memory_bytes(0x1p41);
    load.set_memory_used_bytes(0x1p39);
    for (int slot = 0; slot < offer_.slots(); ++slot) {
      v1::GpuLoad gpu;
      gpu.set_name("Simulated GPU with 80 GiB");
      gpu.set_memory_bytes(80 * 0x1p30);
      gpu.set_memory_used_bytes(slot < heartbeat.processes_size() ? 71 * 0x1p30 : 0);
      gpu.set_utilization(slot < heartbeat.processes_size() ? 0.97 : 0);
      AddGpu(gpu, *heartbeat.mutable_load());
    }
  }
  stream_->Write(std::move(message));
  ++cluster_.heartbeats;
}

void SimulatedNode::FinishStep() {
  const absl::MutexLock lock(mutex_);
  wire::Report report;
  report.mutable_note()->mutable_step()->set_step(++step_);
  for (const int64_t driver : drivers_) Report(driver, report);
}

void SimulatedNode::CreateGroups() {
  const absl::MutexLock lock(mutex_);
  if (drivers_.empty()) return;
  std::map<std::string, wire::CreateGroup> groups;
  for (int rank = 0; rank < cluster_.ranks_in_groups; ++rank) {
    for (const auto& [name, index] : GroupsOfRank(rank, cluster_.slots)) {
      groups[name].set_name(name);
      wire::CreateGroup::Member& member = *groups[name].add_members();
      member.set_gang("policy");
      member.set_rank(rank);
    }
  }
  wire::Report report;
  for (auto& [name, group] : groups)
    *report.mutable_request()->mutable_create_groups()->add_groups() = std::move(group);
  Report(drivers_.front(), report);
}

void SimulatedNode::JoinGroups() {
  const absl::MutexLock lock(mutex_);
  for (const auto& [process, worker] : workers_) GoOnConnecting(process);
}

void SimulatedNode::GoOnConnecting(int64_t process) {
  Worker& worker = workers_.at(process);
  const auto groups = GroupsOfRank(worker.rank, cluster_.slots);
  const size_t group = worker.requests / kRequestsOfAGroup;
  const int round = worker.requests++ % kRequestsOfAGroup - 1;
  if (group == groups.size()) {
    ++cluster_.connected;
    return;
  }
  const auto& [name, index] = groups.at(group);
  wire::Report report;
  if (round < 0) {
    report.mutable_request()->set_join_group(name);
  } else {
    wire::Contribution& part = *report.mutable_request()->mutable_contribution();
    part.set_group(name);
    part.set_epoch(worker.epoch);
    part.set_round(round);
    if (round < 2 || index == 0) part.set_data(std::string(kContributionBytes.at(round), 'x'));
  }
  Report(process, report);
}

// A result that a real agent would fetch from another agent counts as having arrived.
void SimulatedNode::Deliver(const wire::AgentCommand::Deliver& delivery) {
  const wire::Response& response = delivery.response();
  if (response.outcome().code() != 0) throw std::runtime_error(response.outcome().message());
  for (const auto& [process, request] : delivery.requests()) {
    if (!workers_.contains(process)) {
      (response.has_gang_ready() ? cluster_.has_gang : cluster_.has_groups) = true;
      continue;
    }
    if (response.has_membership()) workers_.at(process).epoch = response.membership().epoch();
    GoOnConnecting(process);
  }
}

void SimulatedNode::Obey(const wire::AgentCommand& command) {
  cluster_.received_bytes += static_cast<int64_t>(command.ByteSizeLong());
  if (command.has_welcome()) {
    offer_.set_resumes(true);
    ++cluster_.welcomed;
  } else if (command.has_receipt()) {
    for (wire::AgentMessage& again : link_.Confirm(command.receipt()))
      stream_->Write(std::move(again));
  } else if (!link_.Accept(command.number())) {
    return;
  } else if (command.has_launch()) {
    Launch(command.launch());
  } else if (command.has_deliver()) {
    Deliver(command.deliver());
  } else if (command.has_inspect() || command.has_read_log()) {
    wire::AgentMessage answer;
    command.has_inspect() ? answer.mutable_inspection()->set_id(command.inspect().id())
                          : answer.mutable_log()->set_id(command.read_log().id());
    stream_->Write(std::move(answer));
  }
}

void SimulatedNode::Launch(const wire::Launch& launch) {
  wire::AgentMessage started;
  started.mutable_event()->set_process(launch.process());
  started.mutable_event()->set_started_pid(static_cast<int>(launch.process()));
  Send(std::move(started));
  wire::Vitals& vitals = *heartbeat_.add_processes();
  vitals.set_process(launch.process());
  vitals.set_awake(true);
  wire::Report report;
  if (launch.slot() < 0) {
    drivers_.push_back(launch.process());
    report.mutable_request()->mutable_spawn_gang()->set_name("policy");
    Report(launch.process(), report);
    return;
  }
  workers_[launch.process()] = {.rank = launch.assignment().rank()};
  report.set_listening(absl::StrCat(offer_.host(), ":", 40000 + launch.slot()));
  Report(launch.process(), report);
  for (const std::string& role : cluster_.roles) {
    report.set_role(role);
    Report(launch.process(), report);
  }
  vitals.set_role("policy");
  vitals.set_method("backward");
  vitals.set_calls(1);
  for (int epoch = 1; epoch <= 3; ++epoch) {
    wire::Lane& lane = *vitals.add_lanes();
    lane.set_epoch(epoch);
    lane.set_started(7);
    lane.set_reached(7);
    lane.set_completed(7);
  }
  // One collective is always under way, and its record is the larger part of a worker's vitals.
  wire::Lane& lane = *vitals.mutable_lanes(0);
  lane.set_started(8);
  wire::CollectiveRecord& record = *lane.mutable_oldest();
  record.set_group("policy.dp");
  record.set_sequence(8);
  record.set_operation("all_reduce");
  record.set_tensor("f32[218112000]");
  record.set_label("layer.17.grad");
  ++cluster_.workers;
}

void SimulatedNode::Report(int64_t process, const wire::Report& report) {
  wire::AgentMessage message;
  message.mutable_event()->set_process(process);
  *message.mutable_event()->mutable_report() = report;
  Send(std::move(message));
}

void SimulatedNode::Send(wire::AgentMessage message) {
  const wire::AgentMessage& numbered = link_.Send(std::move(message));
  if (stream_ != nullptr) stream_->Write(numbered);
}

}  // namespace rankherd
