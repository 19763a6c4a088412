// One real controller, with its database, under 2,000 simulated nodes with 16,384 actors; the time
// that 4,096 ranks take to build their groups; and the memory of an idle controller and agent.
// With `groups` as its argument, it measures only the groups. Exits 1 if a target is missed.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "cli/controller_client.h"
#include "common/file.h"
#include "common/os/process.h"
#include "common/os/subprocess.h"
#include "common/rpc/token.h"
#include "controller/controller.h"
#include "runtime/exception.h"
#include "runtime/init.h"
#include "tests/support/simulated_node.h"

namespace rankherd {
namespace {

constexpr int kNodes = 2000;
constexpr int kSlotsOfANode = 9;
constexpr int kJobs = 4;
constexpr int kRanksOfAJob = 4096;
constexpr int kStatusRepeats = 15;
constexpr absl::Duration kSteadyTime = absl::Seconds(30);

void Await(absl::FunctionRef<bool()> condition) {
  for (const absl::Time give_up = absl::Now() + absl::Minutes(1); !condition();
       absl::SleepFor(absl::Milliseconds(2))) {
    if (absl::Now() > give_up)
      throw std::runtime_error("the cluster did not get there in a minute");
  }
}

double Milliseconds(absl::FunctionRef<void()> action) {
  const absl::Time start = absl::Now();
  action();
  return absl::ToDoubleMilliseconds(absl::Now() - start);
}

// The word at `index` after the last `marker` in a file of the process's folder in /proc.
double ProcFigure(pid_t pid, const std::string& file, std::string_view marker, size_t index) {
  const std::string text = ValueOrThrow(ReadFile(absl::StrCat("/proc/", pid, "/", file), 1 << 20));
  const std::vector<std::string> words = absl::StrSplit(
      text.substr(text.rfind(marker) + marker.size()), absl::ByAnyChar(" \t\n"), absl::SkipEmpty());
  return std::stod(words.at(index));
}

double Mebibytes(pid_t pid, std::string_view field) {
  return ProcFigure(pid, "status", field, 0) / 1024;
}

double CpuSeconds(pid_t pid) {
  return (ProcFigure(pid, "stat", ")", 11) + ProcFigure(pid, "stat", ")", 12)) /
         static_cast<double>(sysconf(_SC_CLK_TCK));
}

pid_t ChildOf(pid_t parent) {
  for (const fs::path& entry : FolderEntries("/proc")) {
    pid_t pid = 0;
    if (absl::SimpleAtoi(entry.filename().string(), &pid) &&
        absl::StrContains(ReadFile(entry / "status", 1 << 20).value_or(""),
                          absl::StrCat("PPid:\t", parent, "\n")))
      return pid;
  }
  throw std::runtime_error("the agent has no sweeper");
}

class ScaleBenchmark {
 public:
  explicit ScaleBenchmark(fs::path folder) : folder_(std::move(folder)) {}

  bool Run(bool only_groups) {
    if (!only_groups) MeasureIdle();
    MeasureGroups();
    if (only_groups) return met_;
    StartController("large");
    const std::jthread hearts = StartNodes(kNodes, kSlotsOfANode);
    Show("all nodes have joined after", Milliseconds([&] { ConnectAll(); }), "ms");
    MeasurePlacement();
    MeasureSteadyState();
    MeasureStatus({"status"});
    MeasureStatus({"status", "--json"});
    Show("controller's peak memory", Mebibytes(controller_->pid(), "VmHWM:"), "MiB", 500);
    MeasureRestart();
    return met_;
  }

 private:
  void Show(std::string_view what, double value, std::string_view unit, double target = HUGE_VAL) {
    met_ &= value < target;
    std::cout << absl::StrFormat(
                     "%-58s %8.2f %-5s%s\n", what, value, unit,
                     target == HUGE_VAL
                         ? ""
                         : absl::StrCat(value < target ? " under " : " MISSES ", target))
              << std::flush;
  }

  std::unique_ptr<Subprocess> Start(std::vector<std::string> arguments,
                                    const fs::path& output) const {
    arguments.insert(arguments.begin(), ProgramFolder() / "rankherd");
    const File log = ValueOrThrow(File::Open(output, O_WRONLY | O_CREAT | O_APPEND));
    return ValueOrThrow(Subprocess::Start(
        {.argv = arguments, .env = {{"RANKHERD_CONTROLLER", address_}}, .output_fd = log.fd()}));
  }

  void StartController(const std::string& state) {
    controller_.reset();
    const fs::path bound = folder_ / state / kAddressFile;
    ThrowIfError(RemoveTree(bound));
    controller_ = Start({"controller", "--listen=:0", "--dashboard=:0", "--state", folder_ / state},
                        folder_ / "log");
    Await([&] { return Exists(bound); });
    address_ = absl::StripAsciiWhitespace(ValueOrThrow(ReadFile(bound, 100)));
  }

  ControllerClient Client() const { return ValueOrThrow(ControllerClient::For({address_})); }

  void MeasureIdle() {
    StartController("idle");
    const auto agent = Start({"agent", "--state", folder_ / "agent"}, folder_ / "log");
    Await([&] { return !ValueOrThrow(Client().BriefStatus()).nodes().empty(); });
    absl::SleepFor(absl::Seconds(5));
    const pid_t sweeper = ChildOf(agent->pid());
    Show("idle controller, agent and sweeper, resident",
         Mebibytes(controller_->pid(), "VmRSS:") + Mebibytes(agent->pid(), "VmRSS:") +
             Mebibytes(sweeper, "VmRSS:"),
         "MiB", 80);
  }

  // Returns the thread that sends the nodes' heartbeats.
  std::jthread StartNodes(int count, int slots) {
    cluster_ = new SimulatedCluster{ValueOrThrow(LoadToken()), slots, {"policy"}, kRanksOfAJob};
    nodes_.clear();
    for (int index = 0; index < count; ++index)
      nodes_.push_back(new SimulatedNode(index, *cluster_));
    return std::jthread(std::bind_front(&ScaleBenchmark::BeatAll, this));
  }

  void MeasureGroups() {
    constexpr int kTp = 8;
    StartController("groups");
    const std::jthread hearts = StartNodes(kRanksOfAJob / kTp, kTp);
    ConnectAll();
    const ControllerClient client = Client();
    ValueOrThrow(client.Submit(JobOfRanks()));
    Await([&] { return cluster_->has_gang.load(); });
    absl::SleepFor(absl::Seconds(2));
    const int64_t bytes_before = cluster_->received_bytes;
    double longest_status = 0;
    const double all = Milliseconds([&] {
      for (SimulatedNode* node : nodes_) node->CreateGroups();
      Await([&] { return cluster_->has_groups.load(); });
      const std::jthread asker([&](const std::stop_token& stop) {
        for (; !stop.stop_requested(); absl::SleepFor(absl::Milliseconds(50))) {
          longest_status =
              std::max(longest_status, Milliseconds([&] { met_ &= client.BriefStatus().ok(); }));
        }
      });
      for (SimulatedNode* node : nodes_) node->JoinGroups();
      Await([&] { return cluster_->connected == kRanksOfAJob; });
    });
    Show("4,096 ranks have built their 521 groups after", all, "ms", 2000);
    Show("  the controller has sent",
         static_cast<double>(cluster_->received_bytes - bytes_before) / (1 << 20), "MiB");
    Show("  longest wait for its status meanwhile", longest_status, "ms", 1000);
  }

  // Four times a second each, and spread evenly over that time. Drivers finish a step each second.
  void BeatAll(const std::stop_token& stop) {
    constexpr int kTurns = 25;
    absl::Time due = absl::Now();
    for (int64_t turn = 0; !stop.stop_requested(); ++turn) {
      for (size_t index = turn % kTurns; index < nodes_.size(); index += kTurns) {
        nodes_[index]->Beat();
        if (turn / kTurns % 4 == 0) nodes_[index]->FinishStep();
      }
      due = std::max(due + absl::Milliseconds(250) / kTurns, absl::Now() - absl::Milliseconds(250));
      absl::SleepFor(due - absl::Now());
    }
  }

  void ConnectAll() {
    cluster_->welcomed = 0;
    for (SimulatedNode* node : nodes_) node->Connect(address_);
    Await([&] { return cluster_->welcomed == std::ssize(nodes_); });
  }

  bool AllRun() const {
    const v1::ClusterStatus status = ValueOrThrow(Client().Status(""));
    int running = 0;
    for (const v1::JobStatus& job : status.jobs()) {
      if (job.state() != "RUNNING")
        throw std::runtime_error("a job is " + job.state() + ": " + job.error().summary());
      running += std::ranges::count(job.actors(), "working", &v1::ActorStatus::activity);
    }
    return running == kJobs * (kRanksOfAJob + 1);
  }

  static wire::Submission JobOfRanks() {
    wire::Submission submission;
    submission.set_name("scale");
    submission.set_driver("simulated");
    wire::Submission::Reservation& gang = *submission.add_reservations();
    gang.set_gang("policy");
    gang.set_slots(kRanksOfAJob);
    return submission;
  }

  void MeasurePlacement() {
    const wire::Submission submission = JobOfRanks();
    const ControllerClient client = Client();
    double placed = 0;
    double launched = 0;
    for (int job = 1; job <= kJobs; ++job) {
      absl::SleepFor(absl::Seconds(3));
      const absl::Time start = absl::Now();
      std::string id;
      placed =
          std::max(placed, Milliseconds([&] { id = ValueOrThrow(client.Submit(submission)); }));
      if (ValueOrThrow(client.Watch(id, -1)).status().state() != "RUNNING")
        throw std::runtime_error("it was not placed");
      Await([&] { return cluster_->workers == job * kRanksOfAJob; });
      launched = std::max(launched, absl::ToDoubleMilliseconds(absl::Now() - start));
    }
    Show("submit of 4,096 ranks, placed and stored; longest of 4", placed, "ms", 100);
    Show("  until every node has its launches", launched, "ms");
    Await([&] { return AllRun(); });
  }

  void MeasureSteadyState() {
    const double before = CpuSeconds(controller_->pid());
    const int64_t heartbeats = cluster_->heartbeats;
    absl::SleepFor(kSteadyTime);
    const double seconds = absl::ToDoubleSeconds(kSteadyTime);
    Show("controller's CPU", (CpuSeconds(controller_->pid()) - before) / seconds, "cores", 1);
    const double rate = static_cast<double>(cluster_->heartbeats - heartbeats) / seconds;
    Show("  heartbeats a second, of 8,000 that are due", rate, "");
    met_ &= rate > 0.98 * 4 * kNodes && AllRun();
  }

  void MeasureStatus(const std::vector<std::string>& command) {
    std::vector<double> times(kStatusRepeats);
    for (double& time : times) {
      time = Milliseconds([&] { met_ &= Start(command, "/dev/null")->Wait().code == 0; });
      absl::SleepFor(absl::Milliseconds(300));
    }
    std::ranges::sort(times);
    Show(absl::StrCat("`rankherd ", absl::StrJoin(command, " "), "`, start to exit; median of ",
                      kStatusRepeats),
         times[kStatusRepeats / 2], "ms", 250);
    Show("  longest", times.back(), "ms");
  }

  void MeasureRestart() {
    Show("from SIGKILL until all actors are seen running again", Milliseconds([&] {
           StartController("large");
           ConnectAll();
           Await([&] { return absl::SleepFor(absl::Milliseconds(200)), AllRun(); });
         }),
         "ms");
  }

  const fs::path folder_;

  std::string address_;
  std::unique_ptr<Subprocess> controller_;
  // Their streams may call back until the process ends.
  SimulatedCluster* cluster_ = nullptr;
  std::vector<SimulatedNode*> nodes_;
  bool met_ = true;
};

}  // namespace
}  // namespace rankherd

int main(int count, char** arguments) {
  using namespace rankherd;
  const bool only_groups = count == 2 && std::string_view(arguments[1]) == "groups";
  if (count > 1 && !only_groups) {
    std::cerr << "usage: bench/run scale [groups]\n";
    return 2;
  }
  InitProcess();
  RaiseOpenFileLimit();
  setenv("RANKHERD_TOKEN", RandomSecret().c_str(), 1);
  for (const char* name : {"RANKHERD_TLS_CA", "RANKHERD_TLS_CERT", "RANKHERD_TLS_KEY"})
    unsetenv(name);
  // On the disk of the build, as /tmp may be memory.
  const fs::path folder = ProgramFolder().parent_path() / absl::StrCat("scale-", getpid());
  bool met = false;
  absl::Status status = MakeFolders(folder);
  status.Update(Catch([&] { met = ScaleBenchmark(folder).Run(only_groups); }));
  status.Update(RemoveTree(folder));
  if (!status.ok()) std::cerr << status.message() << "\n";
  std::cout.flush();
  _exit(met ? 0 : 1);  // gRPC's threads are still at work.
}
