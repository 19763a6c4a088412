// This file is the entry point of the rankherd CLI. It defines the commands' flags and help text,
// and turns their results into exit codes.
#include <unistd.h>

#include <csignal>
#include <functional>
#include <iostream>
#include <limits>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "cli/commands.h"
#include "cli/stall_watch.h"
#include "common/os/process.h"
#include "common/rpc/address.h"
#include "common/text.h"
#include "common/version.h"
#include "results/run_summary.h"
#include "runtime/exception.h"
#include "runtime/init.h"
#include "runtime/python_process.h"

namespace rankherd {
namespace {

class CommandLine {
 public:
  CommandLine() {
    app_.require_subcommand(1);
    app_.get_formatter()->enable_footer_formatting(false);
    app_.set_version_flag("--version", DescribeBuild());
    AddInit();
    AddRun();
    AddController();
    AddAgent();
    AddSubmit();
    AddPlan();
    AddExport();
    AddResults();
    AddImport();
    AddServing();
    AddQueries();
    AddUpkeep();
    app_.footer(
        "Examples:\n"
        "  rankherd init                               write a job, its data and its reward\n"
        "  rankherd run job.yaml                       train on this machine\n"
        "  rankherd doctor                             check this machine\n"
        "  rankherd plan job.yaml                      see its layout and memory\n"
        "  rankherd submit job.yaml --wait             train on a cluster\n"
        "`rankherd COMMAND --help` has each command's flags and examples.");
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

  CLI::App& Add(const std::string& name, const std::string& purpose,
                const std::vector<std::string>& examples, Command command) {
    commands_[name] = std::move(command);
    std::string footer = "Examples:";
    for (const std::string& example : examples)
      absl::StrAppend(&footer, "\n  rankherd ", name, example.empty() ? "" : " ", example);
    return *app_.add_subcommand(name, purpose)->footer(footer);
  }

  CLI::Option* AddControllerOption(CLI::App& command) {
    CLI::Option* address =
        command.add_option("--controller", endpoint_.address, "The controller's address")
            ->type_name("HOST:PORT")
            ->envname("RANKHERD_CONTROLLER")
            ->capture_default_str();
    command
        .add_option("--tls-ca", endpoint_.tls_authorities,
                    "Use TLS, and trust the certificates in this file")
        ->type_name("FILE")
        ->envname("RANKHERD_TLS_CA");
    return address;
  }

  void AddJobFile(CLI::App& command) {
    command.add_option("JOB.yaml", job_.file, "The job file")->required();
    command.add_option("OVERRIDES", job_.overrides, "Keys to change")->type_name("key.path=value");
  }

  void AddJobOptions(CLI::App& command) {
    AddJobFile(command);
    command.add_option("--out", job_.out, "The run folder (default: a new one under runs/)")
        ->type_name("DIR");
    command.add_flag(
        "--resume", job_.resume,
        "Go on from the newest checkpoint of --out, or of the run that was started last");
    command
        .add_option("--resume-from", job_.resume_from, "The same, from the checkpoint of this step")
        ->type_name("STEP")
        ->check(CLI::Range(1, std::numeric_limits<int>::max()))
        ->each([this](const std::string& /*step*/) { job_.resume = true; });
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
    command
        .add_option("--dashboard", listen.dashboard, "Serve the dashboard, /api and /metrics here")
        ->type_name("HOST:PORT")
        ->capture_default_str();
    AddTlsOptions(command, listen);
  }

  static void AddTlsOptions(CLI::App& command, ListenArguments& listen) {
    command
        .add_option("--tls-cert", listen.tls_certificate, "Serve TLS with this certificate chain")
        ->type_name("FILE");
    command.add_option("--tls-key", listen.tls_key, "Its private key")->type_name("FILE");
    command.add_flag("--insecure", listen.insecure,
                     "Allow addresses beyond loopback, without encryption");
  }

  void AddInit() {
    Add("init", "Write a starter job, with its data and its reward", {"", "my-first-job"}, [this] {
      return InitCommand(id_);
    }).add_option("DIR", id_, "Where to (default: the current folder)");
  }

  void AddRun() {
    CLI::App& run = Add("run", "Train on this machine",
                        {"examples/quickstart.yaml steps=10 --out runs/first",
                         "examples/offline.yaml policy.parallel.dp=4 --inject crash:policy/2@3"},
                        [this] { return RunCommand(job_, run_listen_, agent_.share_gpus); });
    AddJobOptions(run);
    AddListenOptions(run, run_listen_);
    CLI::App& eval =
        Add("eval", "Score a model, a run or a checkpoint on a job's validation data",
            {"job.yaml", "job.yaml model=runs/first validation.samples=8 validation.temperature=1"},
            [this] { return EvalCommand(job_, run_listen_, agent_.share_gpus); });
    AddJobFile(eval);
    eval.add_option("--out", job_.out,
                    "The folder for the results (default: a new one under runs/)")
        ->type_name("DIR");
    for (CLI::App* command : {&run, &eval})
      command->add_flag("--share-gpus", agent_.share_gpus,
                        "Allow more workers than GPUs, for tests");
  }

  void AddController() {
    CLI::App& controller = Add(
        "controller", "Run a cluster's controller",
        {"--dashboard 127.0.0.1:7471",
         "--listen 0.0.0.0:7470 --dashboard 0.0.0.0:7471 --tls-cert head.pem --tls-key head.key"},
        [this] { return ControllerCommand(controller_listen_, controller_); });
    AddListenOptions(controller, controller_listen_);
    controller.get_option("--tls-cert")->envname("RANKHERD_TLS_CERT");
    controller.get_option("--tls-key")->envname("RANKHERD_TLS_KEY");
    controller.add_flag("--local", controller_.local)->group("");
    controller.add_flag("--new-token", controller_.new_token,
                        "Start even if running jobs have another token, which ends them");
    controller
        .add_option("--state", controller_.state,
                    "Its folder (default: under ~/.local/state/rankherd)")
        ->type_name("DIR");
  }

  void AddAgent() {
    CLI::App& agent = Add("agent", "Offer this node to a controller",
                          {"--controller head:7470 --tls-ca head.pem --label gpu=h100",
                           "--controller head:7470 --insecure --cpu --slots 4"},
                          [this] { return AgentCommand(endpoint_, agent_); });
    AddControllerOption(agent);
    agent.add_option("--name", agent_.name, "The node's name (default: its host name)")
        ->type_name("NAME");
    agent
        .add_option("--slots", agent_.slots, "How many workers it takes (default: one a GPU, or 1)")
        ->check(CLI::Range(0, 1024));
    agent
        .add_option("--label", agent_.labels,
                    "Something that jobs can ask for, in scheduling.labels")
        ->type_name("NAME=VALUE")
        ->allow_extra_args(false);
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
    agent.add_flag("--local", agent_.local)->group("");
    AddAgentLimits(agent);
    agent.add_flag("--cpu", agent_.cpu, "Offer CPU slots even if there are GPUs");
    agent.add_flag("--share-gpus", agent_.share_gpus, "Allow more slots than GPUs, for tests");
    agent.add_flag("--insecure", agent_.insecure,
                   "Allow an address beyond loopback, without encryption");
  }

  void AddAgentLimits(CLI::App& agent) {
    agent
        .add_option("--log-total", agent_.log_total_mib,
                    "Beyond this, the logs of the oldest jobs are removed")
        ->type_name("MiB")
        ->check(CLI::Range(1, 1 << 30))
        ->capture_default_str();
    agent
        .add_option("--log-cap", agent_.log_cap_mib,
                    "The most that is kept of each process's output")
        ->type_name("MiB")
        ->check(CLI::Range(1, 1 << 20))
        ->capture_default_str();
    agent
        .add_option(
            "--controller-timeout", agent_.controller_timeout_seconds,
            "Have all jobs save and stop after this long without a word from the controller")
        ->type_name("SECONDS")
        ->check(CLI::Range(2, 1 << 30))
        ->capture_default_str();
  }

  void AddSubmit() {
    CLI::App& submit = Add("submit", "Send a job to a cluster, and print its id",
                           {"job.yaml policy.parallel.dp=2 --wait",
                            "job.yaml scheduling.priority=10 --out /shared/runs/urgent"},
                           [this] { return SubmitCommand(endpoint_, job_, wait_); });
    AddJobOptions(submit);
    AddControllerOption(submit);
    submit.add_flag("--wait", wait_, "Follow the job, and exit as it does");
  }

  void AddPlan() {
    CLI::App& plan =
        Add("plan", "Check a job's layout and estimate its memory; starts nothing",
            {"examples/qwen3-8b-math.yaml", "job.yaml policy.parallel.tp=4 --gpu-memory 40"},
            [this] { return PlanCommand(job_, gpu_gib_, json_); });
    AddJobFile(plan);
    plan.add_option("--gpu-memory", gpu_gib_,
                    "Plan for GPUs of this size (default: this machine's, or 80)")
        ->type_name("GiB")
        ->check(CLI::Range(1.0, 1e6));
    plan.add_flag("--json", json_, "Print JSON");
  }

  void AddExport() {
    CLI::App& command =
        Add("export", "Turn a checkpoint into a Hugging Face folder",
            {"runs/quickstart --to my-model", "runs/quickstart/checkpoints/step-20 --to my-model"},
            [this] { return ExportCommand(id_, export_); });
    command.add_option("DIR", id_, "A checkpoint, or a run folder for its newest")->required();
    command.add_option("--to", export_.to, "A folder that is new or empty")
        ->type_name("FOLDER")
        ->required()
        ->check([](const std::string& to) { return to.empty() ? "must not be empty" : ""; });
    command.add_option("--dtype", export_.dtype, "The type of the exported weights")
        ->check(CLI::IsMember({"fp32", "bf16"}))
        ->capture_default_str();
    command.add_flag("--adapter", export_.adapter,
                     "Write only the LoRA adapters, as a PEFT folder");
    command
        .add_option("--base", export_.base,
                    "The model that the run started from, if it has frozen weights and has moved")
        ->type_name("FOLDER");
  }

  void AddResults() {
    CLI::App& samples =
        Add("samples", "Show a run's prompts, responses and rewards",
            {"runs/first", "runs/first --step 3 --worst", "runs/first --validation --row 7"},
            [this] { return SamplesCommand(id_, samples_, json_); });
    samples.add_option("DIR", id_, "A run folder")->required();
    samples
        .add_option("--step", samples_.step,
                    "Only this step (default: the last, unless --row is given)")
        ->check(CLI::NonNegativeNumber);
    samples.add_option("--row", samples_.row, "Only the prompt in this row of the data")
        ->check(CLI::NonNegativeNumber);
    samples.add_option("--source", samples_.source, "Only the prompts of this data_source");
    samples.add_flag_callback(
        "--best", [this] { samples_.order = SampleQuery::Order::kBest; },
        "The highest rewards first");
    samples
        .add_flag_callback(
            "--worst", [this] { samples_.order = SampleQuery::Order::kWorst; },
            "The lowest rewards first")
        ->excludes("--best");
    samples.add_flag("--validation", samples_.validation, "Show validation responses");
    samples.add_option("--limit", samples_.limit, "The most samples to show")
        ->check(CLI::Range(1, kMaxSamplesAtOnce))
        ->capture_default_str();
    samples.add_flag("--json", json_, "Print JSON lines");

    CLI::App& dashboard =
        Add("dashboard", "Serve run folders, or print a link to a controller's dashboard",
            {"runs", "runs/first runs/second", "", "JOB"}, [this] { return Dashboard(); });
    dashboard
        .add_option("DIR|JOB", places_, "Run folders or folders of runs; or a job's id or name")
        ->check([](const std::string& id) { return id.empty() ? "must not be empty" : ""; });
    AddControllerOption(dashboard);
    dashboard.add_option("--listen", folders_listen_.listen, "Where run folders are served")
        ->type_name("HOST:PORT")
        ->capture_default_str();
    AddTlsOptions(dashboard, folders_listen_);
  }

  absl::StatusOr<ExitCode> Dashboard() const {
    if (places_.empty()) return DashboardCommand(endpoint_, "");
    const std::string& first = places_.front();
    const bool names_job =
        places_.size() == 1 && first.find('/') == std::string::npos && RunFoldersIn(first).empty();
    return names_job ? DashboardCommand(endpoint_, first)
                     : FolderDashboardCommand(places_, folders_listen_);
  }

  void AddImport() {
    CLI::App& command =
        Add("import", "Turn a verl command line or a TRL config into a job file",
            {"verl data.train_files=train.parquet actor_rollout_ref.model.path=Qwen/Qwen3-8B",
             "verl run_qwen3.sh > job.yaml", "trl grpo.yaml --learning_rate 1e-5 > job.yaml"},
            [this]() -> absl::StatusOr<ExitCode> {
              std::vector<std::string> arguments = app_.get_subcommand("import")->remaining();
              arguments.insert(arguments.begin(), id_);
              return PythonProcess::BecomeCommand("import_command.py", arguments);
            });
    command.add_option("FRAMEWORK", id_, "Its arguments, or files that hold them, follow")
        ->required()
        ->check(CLI::IsMember({"verl", "trl"}));
    command.prefix_command();
  }

  void AddServing() {
    CLI::App& serve =
        Add("serve", "Answer OpenAI's API with a model; the API key is the token",
            {"runs/quickstart", "Qwen/Qwen3-8B rollout.parallel.tp=2 --listen 127.0.0.1:9000"},
            [this] { return ServeCommand(serve_, serve_listen_); });
    CLI::App& chat = Add("chat", "Talk to a model in the terminal",
                         {"runs/quickstart", "Qwen/Qwen3-0.6B rollout.temperature=0.7"},
                         [this] { return ChatCommand(serve_); });
    for (CLI::App* command : {&serve, &chat}) {
      command
          ->add_option("MODEL", serve_.source,
                       "A model's folder or hub name, an adapter, a run folder or a checkpoint")
          ->required();
      command->add_option("OVERRIDES", serve_.overrides, "Keys to set")
          ->type_name("key.path=value");
      command->add_flag("--share-gpus", serve_.share_gpus,
                        "Allow more workers than GPUs, for tests");
    }
    serve.add_option("--listen", serve_listen_.listen, "Where the API is served")
        ->type_name("HOST:PORT")
        ->capture_default_str();
    AddTlsOptions(serve, serve_listen_);
  }

  void AddQueries() {
    CLI::App& status =
        Add("status", "Show nodes and jobs, or one job's actors", {"--watch", "JOB --json"},
            [this] { return StatusCommand(endpoint_, id_, json_, follow_); });
    CLI::App& logs =
        Add("logs", "Print the output of a job's processes", {"JOB --actor policy/3 --follow"},
            [this] { return LogsCommand(endpoint_, id_, actor_, follow_, tail_); });
    CLI::App& cancel = Add("cancel", "Stop a job", {"JOB", "JOB --save"},
                           [this] { return CancelCommand(endpoint_, id_, save_); });
    cancel.add_flag("--save", save_,
                    "First save its last finished step, so that it can be resumed");
    CLI::App& explain =
        Add("explain", "Show the latest error of a job or a run folder in full",
            {"JOB", "runs/quickstart"}, [this] { return ExplainCommand(endpoint_, id_, json_); });
    CLI::App& stacks = Add("stacks", "Show every rank's stack and last collectives, now", {"JOB"},
                           [this] { return StacksCommand(endpoint_, id_); });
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
    logs.add_option("--tail", tail_, "Begin with the last N lines of each log")
        ->type_name("N")
        ->check(CLI::NonNegativeNumber);
    logs.add_flag("-f,--follow", follow_, "Go on until the job ends");
    status.add_flag("--watch", follow_, "Show it anew as it changes; with a job, until that ends");
  }

  void AddUpkeep() {
    CLI::App& drain = Add("drain", "Give a node no more jobs", {"n3 --move --wait", "n3 --undo"},
                          [this] { return DrainCommand(endpoint_, id_, undo_, move_, wait_); });
    drain.add_option("NODE", id_, "The node's name")->required();
    AddControllerOption(drain);
    drain.add_flag("--wait", wait_, "Return only when its jobs have ended or left");
    drain.add_flag("--move", move_, "Move its training jobs to other nodes, each after a step");
    drain.add_flag("--undo", undo_, "Give it jobs again")->excludes("--wait", "--move");

    CLI::App& doctor =
        Add("doctor", "Check this machine, or the cluster of a controller that is named",
            {"", "--controller head:7470"},
            [this] { return DoctorCommand(endpoint_, doctors_controller_->count() > 0); });
    doctors_controller_ = AddControllerOption(doctor)->default_str("");
  }

  CLI::App app_{"Reinforcement learning on language models, on one machine or many.", "rankherd"};
  std::map<std::string, Command> commands_;

  Endpoint endpoint_ = {std::string(kDefaultController)};
  const CLI::Option* doctors_controller_ = nullptr;
  JobArguments job_;
  std::optional<double> gpu_gib_;
  ListenArguments run_listen_ = {.listen = absl::StrCat(kLoopbackHost, ":0"),
                                 .dashboard = absl::StrCat(kLoopbackHost, ":0")};
  ListenArguments controller_listen_ = {.listen = std::string(kDefaultController), .dashboard = ""};
  ListenArguments serve_listen_ = {.listen = absl::StrCat(kLoopbackHost, ":8000"), .dashboard = ""};
  ListenArguments folders_listen_ = {.listen = absl::StrCat(kLoopbackHost, ":0"), .dashboard = ""};
  ServeArguments serve_;
  SampleQuery samples_;
  std::vector<std::string> places_;
  std::optional<int> tail_;
  AgentArguments agent_;
  ControllerArguments controller_;
  std::string id_;
  std::string actor_;
  ExportArguments export_;
  bool move_ = false;
  bool wait_ = false;
  bool json_ = false;
  bool follow_ = false;
  bool undo_ = false;
  bool save_ = false;
};

ExitCode Main(int argc, char** argv) {
  InitProcess();
  WatchForStalls();
  // This handler exits at once. Commands that have something to clean up block these signals, so it
  // never runs for them.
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
