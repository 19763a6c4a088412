// This file implements `rankherd doctor`. It asks each agent what its node has and which peers it
// can reach, and then runs a test job on the free slots.
#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "agent/gpus.h"
#include "cli/checkup.h"
#include "cli/commands.h"
#include "cli/controller_client.h"
#include "cli/local_cluster.h"
#include "cli/render_error.h"
#include "common/file.h"
#include "common/os/process.h"
#include "common/rpc/address.h"
#include "common/status.h"
#include "common/text.h"
#include "common/version.h"

namespace rankherd {
namespace {

using Survey = wire::Inspection::Survey;

// Less free space than this in /dev/shm causes a warning. Containers get only 64 MiB by default,
// which NCCL and UCX soon fill.
constexpr int64_t kMinSharedMemory = 1 << 30;
constexpr int kMinDriverForCuda13 = 580;
constexpr size_t kMaxProbedNodes = 16;
constexpr size_t kMaxLinesOfACheck = 12;

class Checkup {
 public:
  explicit Checkup(const ControllerClient& client) : client_(client) {}

  absl::StatusOr<ExitCode> Run() {
    RH_ASSIGN(const wire::ControllerFacts facts, client_.Introduce());
    RH_ASSIGN(status_, client_.BriefStatus());
    RH_TRY(SurveyNodes());
    // The status is fetched again, because a node that had only just joined has now reported its
    // load.
    RH_ASSIGN(status_, client_.BriefStatus());
    CheckNodes();
    CheckVersions(facts.version());
    CheckDevices();
    CheckSharedMemory();
    RH_ASSIGN(const bool connected, CheckReachability());
    if (connected) {
      RH_TRY(CheckSlots());
    } else {
      Say(kCheckSkipped, "training step and all-reduce: the nodes must reach each other first");
    }
    if (AwaitStopSignal(absl::ZeroDuration()) != 0 || interrupted_) return ExitCode::kInterrupted;
    std::cout << "\n" << Count(failures_, "failure") << ", " << Count(warnings_, "warning") << "\n";
    return failures_ == 0 ? ExitCode::kDone : ExitCode::kFailed;
  }

 private:
  // The verdict and the message of one check on one node.
  using Line = std::pair<std::string_view, std::string>;

  void Say(std::string_view verdict, std::string_view text) {
    const std::string line = absl::StrCat(verdict, text);
    failures_ += line.starts_with(kCheckFailed) ? 1 : 0;
    warnings_ += line.starts_with(kCheckWarns) ? 1 : 0;
    std::cout << Printable(line) << "\n" << std::flush;
  }

  // Runs `judge` on every node that answered, and prints one line for each distinct result.
  void CheckEachNode(std::string_view check,
                     absl::FunctionRef<Line(const v1::NodeStatus&, const Survey&)> judge) {
    std::map<Line, std::vector<std::string>> alike;
    for (const v1::NodeStatus& node : status_.nodes()) {
      if (surveys_.contains(node.name()))
        alike[judge(node, surveys_.at(node.name()))].push_back(node.name());
    }
    for (const auto& [line, nodes] : alike)
      Say(line.first, absl::StrCat(check, " of ", ListSome(nodes), ": ", line.second));
  }

  absl::Status SurveyNodes() {
    const auto outside = std::ranges::find_if(status_.nodes(), [](const v1::NodeStatus& node) {
      return node.state() != "LOST" && !IsLoopback(node.address());
    });
    wire::Inspects inspects;
    for (const v1::NodeStatus& node : status_.nodes()) {
      wire::Inspect& inspect = (*inspects.mutable_nodes())[node.name()];
      inspect.set_survey(true);
      if (outside != status_.nodes().end()) inspect.add_peers()->set_address(outside->address());
    }
    RH_ASSIGN(const wire::Inspections answers, client_.InspectNodes(inspects));
    for (const auto& [node, answer] : answers.nodes()) surveys_[node] = answer.survey();
    return absl::OkStatus();
  }

  void CheckNodes() {
    if (status_.has_warning()) Say(kCheckFailed, status_.warning());
    std::vector<std::string> absent;
    for (const v1::NodeStatus& node : status_.nodes()) {
      if (!surveys_.contains(node.name())) absent.push_back(node.name());
      for (const v1::NodeStatus::SetAside& slot : node.set_aside())
        Say(kCheckWarns, absl::StrCat("slot ", slot.slot(), " of ", node.name(),
                                      " is set aside: ", slot.reason()));
    }
    if (!absent.empty()) Say(kCheckWarns, absl::StrCat("nodes: no answer from ", ListSome(absent)));
    Say(surveys_.empty() ? kCheckFailed : kCheckPassed,
        absl::StrCat("nodes: ", surveys_.size(), " answered"));
  }

  void CheckVersions(const std::string& controller) {
    if (controller != Version())
      Say(kCheckWarns, absl::StrCat("version: this is rankherd ", Version(),
                                    ", and the controller ", controller));
    CheckEachNode("version", [&](const v1::NodeStatus& /*node*/, const Survey& survey) -> Line {
      if (survey.version() == controller) return {kCheckPassed, "rankherd " + controller};
      return {kCheckFailed,
              absl::StrCat("rankherd ", survey.version(), ", and the controller has ", controller)};
    });
  }

  void CheckDevices() {
    CheckEachNode("devices", [](const v1::NodeStatus& node, const Survey& survey) -> Line {
      const std::string slots = Count(node.slots(), node.device() + " slot");
      if (node.device() != "cuda") {
        if (survey.installed_gpus() == 0)
          return {kCheckPassed,
                  absl::StrCat(slots, " on ", Count(node.load().cores(), "core"), "; no GPU")};
        return {
            kCheckWarns,
            absl::StrCat(
                slots, ", and ", Count(survey.installed_gpus(), "GPU"), " unused; see ",
                survey.built_with_cuda() ? "--cpu and CUDA_VISIBLE_DEVICES" : "RANKHERD_FLAVOUR")};
      }
      const v1::GpuLoad& gpus = node.load().gpus();
      const std::string text =
          absl::StrCat(slots, " on ", gpus.name(), ", with ", Bytes(gpus.memory_bytes()),
                       " in all; driver ", survey.driver_version());
      const std::string& driver = survey.driver_version();
      if (int major = 0; absl::SimpleAtoi(driver.substr(0, driver.find('.')), &major) &&
                         major < kMinDriverForCuda13)
        return {kCheckWarns, absl::StrCat(text, "; CUDA 13 needs ", kMinDriverForCuda13,
                                          ", or a compatibility package")};
      return {kCheckPassed, text};
    });
  }

  void CheckSharedMemory() {
    CheckEachNode(
        "shared memory", [](const v1::NodeStatus& /*node*/, const Survey& survey) -> Line {
          if (survey.free_shared_memory_bytes() >= kMinSharedMemory)
            return {kCheckPassed, "over 1 GiB is free in /dev/shm"};
          return {kCheckWarns,
                  absl::StrCat(
                      "only ", Bytes(static_cast<double>(survey.free_shared_memory_bytes())),
                      " is free in /dev/shm; give it 1 GiB or more, as with Docker's --shm-size")};
        });
  }

  // Has each node try to reach up to kMaxProbedNodes of the nodes that follow it in name order.
  // Returns whether every probe succeeded.
  absl::StatusOr<bool> CheckReachability() {
    if (surveys_.size() < 2) return true;
    const size_t peers = std::min(surveys_.size() - 1, kMaxProbedNodes);
    wire::Inspects inspects;
    for (auto own = surveys_.begin(); own != surveys_.end(); ++own) {
      auto peer = own;
      for (size_t i = 0; i < peers; ++i) {
        if (++peer == surveys_.end()) peer = surveys_.begin();
        wire::Examine::Peer& probe = *(*inspects.mutable_nodes())[own->first].add_peers();
        probe.set_node(peer->first);
        probe.set_address(peer->second.address());
      }
    }
    RH_ASSIGN(const wire::Inspections answers, client_.InspectNodes(inspects));
    std::set<std::string> broken;
    for (const auto& [node, survey] : surveys_) {
      if (!answers.nodes().contains(node)) {
        broken.insert(node + " has stopped answering");
        continue;
      }
      for (const wire::Findings::Unreachable& failed : answers.nodes().at(node).unreachable()) {
        broken.insert(
            absl::StrCat(node, " cannot reach ", failed.peer().node(), " at ",
                         failed.peer().address(), ": ", failed.cause(), " [",
                         absl::StrJoin(surveys_.at(failed.peer().node()).adapters(), "; "), "]"));
      }
    }
    size_t said = 0;
    for (const std::string& line : broken) {
      if (++said <= kMaxLinesOfACheck) Say(kCheckFailed, "network: " + line);
    }
    if (said > kMaxLinesOfACheck)
      Say(kCheckFailed, absl::StrCat("network: and ", said - kMaxLinesOfACheck, " more"));
    if (said == 0)
      Say(kCheckPassed,
          "network: each node reaches " + Count(static_cast<int64_t>(peers), "other"));
    return said == 0;
  }

  // Returns the test job. It reserves all free GPU slots, or all free CPU slots if no GPU is free.
  wire::Submission SlotTrial() const {
    std::map<std::string, int> free;
    for (const v1::NodeStatus& node : status_.nodes()) {
      if (node.state() == "READY") free[node.device()] += node.free_slots();
    }
    wire::Submission submission;
    submission.set_name("doctor");
    submission.set_driver(kDoctorDriver);
    submission.set_device(free["cuda"] > 0 ? "cuda" : "cpu");
    // The test job ends within seconds, so it gets top priority and does not queue behind jobs that
    // cannot start yet.
    submission.set_priority(std::numeric_limits<int32_t>::max());
    submission.mutable_timeouts()->mutable_startup()->set_seconds(120);
    submission.add_reservations()->set_gang(kDoctorGang);
    submission.mutable_reservations(0)->set_slots(free[submission.device()]);
    return submission;
  }

  absl::Status CheckSlots() {
    RH_ASSIGN(status_, client_.BriefStatus());
    const wire::Submission trial = SlotTrial();
    int untried = -trial.reservations(0).slots();
    for (const v1::NodeStatus& node : status_.nodes())
      untried += node.state() == "LOST" ? 0 : node.slots();
    if (untried > 0)
      Say(kCheckSkipped, Count(untried, "slot") + " in use, drained, set aside or without a GPU");
    if (trial.reservations(0).slots() == 0) {
      Say(kCheckWarns, "training step and all-reduce: no slot is free to try them on");
      return absl::OkStatus();
    }

    RH_ASSIGN(const std::string id, client_.Submit(trial));
    wire::JobUpdate update;
    while (!update.settled()) {
      RH_ASSIGN(update, client_.Watch(id, update.next_note()));
      for (const wire::Note& note : update.notes()) Say("", note.text());
      const bool too_late = update.status().state() == "PENDING";
      if (too_late)
        Say(kCheckSkipped, "training step and all-reduce: another job has just taken the slots");
      interrupted_ |= AwaitStopSignal(absl::ZeroDuration()) != 0;
      if (too_late || interrupted_) return client_.Cancel(id);
    }
    if (update.status().state() != "SUCCEEDED") {
      Say(kCheckFailed, absl::StrCat("the trial job is ", update.status().state()));
      if (update.status().has_error()) std::cout << RenderError(update.status().error(), "");
    }
    return absl::OkStatus();
  }

  const ControllerClient& client_;
  v1::ClusterStatus status_;
  // The survey of each node that answered, keyed by the node's name.
  std::map<std::string, Survey> surveys_;
  int failures_ = 0;
  int warnings_ = 0;
  bool interrupted_ = false;
};

absl::StatusOr<ExitCode> CheckThisMachine() {
  RH_ASSIGN(const fs::path folder, MakeScratchFolder("doctor"));
  const absl::Cleanup remove = [&] { RemoveTree(folder).IgnoreError(); };
  const int gpus = CountGpus();
  RH_ASSIGN(
      const auto cluster,
      LocalCluster::Start({.folder = folder,
                           .controller_flags = {"--listen", absl::StrCat(kLoopbackHost, ":0")},
                           .agent_flags = {"--slots", absl::StrCat(gpus > 0 ? gpus : 2)}}));
  RH_ASSIGN(const ControllerClient client, ControllerClient::For({cluster->address()}));
  return Checkup(client).Run();
}

}  // namespace

absl::StatusOr<ExitCode> DoctorCommand(const Endpoint& endpoint, bool named) {
  BlockStopSignals();
  if (!named) {
    std::cout << "checking this machine; --controller checks a cluster\n";
    return CheckThisMachine();
  }
  RH_ASSIGN(const ControllerClient client, ControllerClient::For(endpoint));
  std::cout << "checking the cluster at " << Printable(endpoint.address) << "\n";
  return Checkup(client).Run();
}

}  // namespace rankherd
