// rankherd: the spelling of the commands, and their exit statuses.
#include <unistd.h>

#include <csignal>
#include <functional>
#include <iostream>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "cli/commands.h"
#include "common/address.h"
#include "common/exception.h"
#include "common/process.h"
#include "common/text.h"

namespace rankherd {
namespace {

class CommandLine {
 public:
  CommandLine() {
    app_.require_subcommand(1);
    app_.set_version_flag("--version", "rankherd " RANKHERD_VERSION);
    AddRun();
    AddController();
    AddAgent();
    AddSubmit();
    AddQueries();
  }

  absl::StatusOr<ExitCode> Execute(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      if (argc > 1 && argv[1][0] != '-' && !commands_.contains(argv[1])) {
        return absl::InvalidArgumentError(
            absl::StrCat("unknown command '", argv[1], "'; see rankherd --help"));
      }
      if (argc == 1) std::cerr << app_.help();
      return app_.exit(error) == 0 ? ExitCode::kDone : ExitCode::kInvalid;
    }
    return commands_.at(app_.get_subcommands().front()->get_name())();
  }

 private:
  using Command = std::function<absl::StatusOr<ExitCode>()>;

  CLI::App& Add(const std::string& name, const std::string& purpose, const std::string& example,
                Command command) {
    commands_[name] = std::move(command);
    return *app_.add_subcommand(name, purpose)->footer("Example: rankherd " + name + " " + example);
  }

  void AddControllerOption(CLI::App& command) {
    command.add_option("--controller", controller_, "The controller's address")
        ->type_name("HOST:PORT")
        ->envname("RANKHERD_CONTROLLER")
        ->capture_default_str();
  }

  void AddJobOptions(CLI::App& command) {
    command.add_option("JOB.yaml", job_.file, "The job file")->required();
    command.add_option("OVERRIDES", job_.overrides, "Keys to change")->type_name("key.path=value");
    command.add_option("--out", job_.out, "The run folder (default: a new one under runs/)")
        ->type_name("DIR");
    command.add_flag("--resume", job_.resume, "Use a folder that already holds a run");
    command
        .add_option("--inject", job_.drills,
                    "Rehearse a fault: crash, exception, hang, oom, device_error, skip_collective, "
                    "wrong_shape, slow or non_finite")
        ->type_name("KIND:ROLE/RANK@STEP")
        ->allow_extra_args(false);
    command.add_flag(
        "--keep-alive", job_.keep_alive,
        "After an error, leave the processes for a debugger until the job is cancelled");
  }

  static void AddListenOptions(CLI::App& command, ListenArguments& listen) {
    command.add_option("--listen", listen.listen, "Where the controller listens")
        ->type_name("HOST:PORT")
        ->capture_default_str();
    command.add_option("--dashboard", listen.dashboard, "Serve /api/status and /healthz here")
        ->type_name("HOST:PORT");
    command.add_flag("--insecure", listen.insecure,
                     "Allow addresses beyond loopback, without encryption");
  }

  void AddRun() {
    CLI::App& run =
        Add("run", "Train on this machine", "examples/quickstart.yaml steps=10 --out runs/first",
            [this] { return RunCommand(job_, run_listen_, agent_.share_gpus); });
    AddJobOptions(run);
    AddListenOptions(run, run_listen_);
    run.add_flag("--share-gpus", agent_.share_gpus, "Allow more workers than GPUs, for tests");
  }

  void AddController() {
    CLI::App& controller =
        Add("controller", "Run a cluster's controller", "--listen 0.0.0.0:7470 --insecure",
            [this] { return ControllerCommand(controller_listen_, state_); });
    AddListenOptions(controller, controller_listen_);
    controller.add_option("--state", state_, "Its folder (default: under ~/.local/state/rankherd)")
        ->type_name("DIR");
  }

  void AddAgent() {
    CLI::App& agent =
        Add("agent", "Offer this node to a controller", "--controller head:7470 --insecure",
            [this] { return AgentCommand(controller_, agent_); });
    AddControllerOption(agent);
    agent.add_option("--name", agent_.name, "The node's name (default: its host name)")
        ->type_name("NAME");
    agent
        .add_option("--slots", agent_.slots, "How many workers it takes (default: one a GPU, or 1)")
        ->check(CLI::Range(0, 1024));
    agent
        .add_option("--state", agent_.state, "Its folder (default: under ~/.local/state/rankherd)")
        ->type_name("DIR");
    agent
        .add_option("--logs", agent_.logs,
                    "Where processes' logs go (default: logs/ in that folder)")
        ->type_name("DIR");
    agent
        .add_option("--address", agent_.address,
                    "Where its workers listen (default: on the route to the controller)")
        ->type_name("HOST");
    agent
        .add_option("--log-cap", agent_.log_cap_mib,
                    "The most that is kept of each process's output")
        ->type_name("MiB")
        ->check(CLI::Range(1, 1 << 20))
        ->capture_default_str();
    agent
        .add_option("--controller-timeout", agent_.controller_timeout_seconds,
                    "End all processes after this long without a word from the controller")
        ->type_name("SECONDS")
        ->check(CLI::Range(2, 1 << 30))
        ->capture_default_str();
    agent.add_flag("--cpu", agent_.cpu, "Offer CPU slots even if there are GPUs");
    agent.add_flag("--share-gpus", agent_.share_gpus, "Allow more slots than GPUs, for tests");
    agent.add_flag("--insecure", agent_.insecure,
                   "Allow an address beyond loopback, without encryption");
  }

  void AddSubmit() {
    CLI::App& submit = Add("submit", "Send a job to a cluster, and print its id",
                           "job.yaml policy.parallel.dp=2 --wait",
                           [this] { return SubmitCommand(controller_, job_, wait_); });
    AddJobOptions(submit);
    AddControllerOption(submit);
    submit.add_flag("--wait", wait_, "Follow the job, and exit as it does");
  }

  void AddQueries() {
    CLI::App& status = Add("status", "Show nodes and jobs, or one job's actors", "--json",
                           [this] { return StatusCommand(controller_, id_, json_); });
    CLI::App& logs =
        Add("logs", "Print the output of a job's processes", "JOB --actor policy/3 --follow",
            [this] { return LogsCommand(controller_, id_, actor_, follow_); });
    CLI::App& cancel =
        Add("cancel", "Stop a job", "JOB", [this] { return CancelCommand(controller_, id_); });
    CLI::App& explain =
        Add("explain", "Show the latest error of a job or a run folder in full", "runs/quickstart",
            [this] { return ExplainCommand(controller_, id_, json_); });
    CLI::App& stacks = Add("stacks", "Show every rank's stack and last collectives, now", "JOB",
                           [this] { return StacksCommand(controller_, id_); });
    for (CLI::App* command : {&status, &logs, &explain, &stacks, &cancel}) {
      command
          ->add_option("JOB", id_,
                       absl::StrCat("A job's id, or the name of its latest run",
                                    command == &explain ? "; or a run folder" : ""))
          ->required(command != &status)
          ->check([](const std::string& id) { return id.empty() ? "must not be empty" : ""; });
      AddControllerOption(*command);
    }
    for (CLI::App* command : {&status, &explain}) command->add_flag("--json", json_, "Print JSON");
    logs.add_option("--actor", actor_, "Only this actor, or this role")->type_name("ROLE[/RANK]");
    logs.add_flag("-f,--follow", follow_, "Go on until the job ends");
  }

  CLI::App app_{"Reinforcement learning on language models, on one machine or many.", "rankherd"};
  std::map<std::string, Command> commands_;

  std::string controller_{kDefaultController};
  JobArguments job_;
  ListenArguments run_listen_ = {.listen = absl::StrCat(kLoopbackHost, ":0"), .dashboard = ""};
  ListenArguments controller_listen_ = {.listen = std::string(kDefaultController), .dashboard = ""};
  AgentArguments agent_;
  std::string state_;
  std::string id_;
  std::string actor_;
  bool wait_ = false;
  bool json_ = false;
  bool follow_ = false;
};

ExitCode Main(int argc, char** argv) {
  InitProcess();
  // Commands with something to clean up hold these signals, and this never runs.
  std::signal(SIGINT, [](int) { _exit(static_cast<int>(ExitCode::kInterrupted)); });
  std::signal(SIGTERM, SIG_DFL);
  absl::StatusOr<ExitCode> result;
  const absl::Status thrown = Catch([&] { result = CommandLine().Execute(argc, argv); });
  if (!thrown.ok()) result = thrown;
  if (result.ok()) return *result;
  std::cerr << "rankherd: " << Printable(result.status().message()) << "\n";
  return absl::IsInvalidArgument(result.status()) ? ExitCode::kInvalid : ExitCode::kFailed;
}

}  // namespace
}  // namespace rankherd

int main(int argc, char** argv) { return static_cast<int>(rankherd::Main(argc, argv)); }
