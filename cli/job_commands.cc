// `run` and `submit`: from a job file to a submission, and from there to the job's end.
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <iostream>
#include <thread>

#include "agent/gpus.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/controller_client.h"
#include "cli/follow.h"
#include "cli/local_cluster.h"
#include "common/process.h"
#include "common/status.h"
#include "common/text.h"
#include "driver/inputs.h"
#include "driver/run_folder.h"
#include "plan/drills.h"
#include "plan/gangs.h"
#include "plan/job_file.h"

namespace rankherd {
namespace {

// runs/NAME, runs/NAME-2, and so on: the first that is new, or to resume, the last that is not.
absl::StatusOr<fs::path> DefaultRunFolder(const v1::JobSpec& spec, bool resume) {
  const std::string stem = IsPlainName(spec.name()) ? spec.name() : "job";
  const auto numbered = [&](int number) {
    return fs::absolute("runs") / (number == 1 ? stem : absl::StrCat(stem, "-", number));
  };
  int number = 1;
  if (resume) {
    while (Exists(numbered(number + 1))) ++number;
    return numbered(number);
  }
  RH_TRY(MakeFolders("runs"));
  // Creating the folder is what keeps simultaneous starts apart.
  for (std::error_code error; !fs::create_directory(numbered(number), error); ++number) {
    if (error && error != std::errc::file_exists) RH_TRY(MakeFolders(numbered(number)));
  }
  return numbered(number);
}

absl::StatusOr<JobFile> LoadJob(const JobArguments& arguments) {
  RH_ASSIGN(JobFile job, LoadJobFile(arguments.file, arguments.overrides));
  for (const std::string& warning : job.warnings)
    std::cerr << "warning: " << Printable(warning) << "\n";
  if (!arguments.out.empty())
    RH_TRY(RunFolder::Check(fs::absolute(arguments.out), arguments.resume));
  return job;
}

absl::StatusOr<fs::path> ChooseRunFolder(const JobArguments& arguments, const v1::JobSpec& spec) {
  if (!arguments.out.empty()) return fs::absolute(arguments.out);
  RH_ASSIGN(fs::path folder, DefaultRunFolder(spec, arguments.resume));
  RH_TRY(RunFolder::Check(folder, arguments.resume));
  return folder;
}

absl::StatusOr<wire::GrpoRun> RunWithoutFolder(const JobFile& job, const JobArguments& arguments) {
  wire::GrpoRun run;
  *run.mutable_job() = job.spec;
  run.set_resume(arguments.resume);
  for (const std::string& drill : arguments.drills) {
    RH_ASSIGN(*run.add_drills(), ParseDrill(drill, job.spec));
  }
  return run;
}

void AddMemoryHints(const v1::JobSpec& spec, wire::Submission& submission) {
  const std::string_view sharing = spec.placement() == "colocated"
                                       ? " `placement: separate` gives each role its own device."
                                       : "";
  auto& hints = *submission.mutable_memory_hints();
  hints["policy"] = absl::StrCat(
      "Lower policy.micro_batch_tokens, or set policy.activation_checkpointing.", sharing);
  hints["reference"] = absl::StrCat(
      "Lower reference.micro_batch_tokens; grpo.kl_coef: 0 starts no reference.", sharing);
  hints["rollout"] = absl::StrCat(
      "Lower rollout.memory_fraction, rollout.max_new_tokens or data.max_prompt_tokens.", sharing);
  hints["driver"] = hints["reward"] = "Lower data.prompts_per_step or grpo.samples_per_prompt.";
}

wire::Submission GrpoSubmission(const JobFile& job, wire::GrpoRun run, const fs::path& folder,
                                bool keep_alive) {
  run.set_folder(folder.string());
  wire::Submission submission;
  submission.set_name(job.spec.name());
  submission.set_driver("rankherd-grpo");
  submission.set_argument(run.SerializeAsString());
  if (job.spec.device() != "auto") submission.set_device(job.spec.device());
  *submission.mutable_timeouts() = job.spec.timeouts();
  submission.set_keep_alive(keep_alive);
  AddMemoryHints(job.spec, submission);
  submission.mutable_env()->insert(job.env.begin(), job.env.end());
  for (const GangPlan& gang : PlanGangs(job.spec)) {
    wire::Submission::Reservation& reservation = *submission.add_reservations();
    reservation.set_gang(gang.roles.front());
    reservation.set_slots(gang.size);
  }
  return submission;
}

ExitCode Conclude(const v1::JobStatus& job) {
  if (job.state() == "SUCCEEDED") return ExitCode::kDone;
  if (!job.has_error()) std::cerr << "the job was cancelled\n";
  return job.error().kind() == v1::Error::INVALID_JOB ? ExitCode::kInvalid : ExitCode::kFailed;
}

absl::StatusOr<LocalCluster::Options> LocalClusterFor(const v1::JobSpec& spec,
                                                      const ListenArguments& listen,
                                                      bool share_gpus) {
  if (spec.device() == "cuda" && CountGpus() == 0) {
    return Invalid("device is cuda, and ", RANKHERD_WITH_CUDA != 0
                                               ? "no GPU is visible here"
                                               : "this is the CPU flavour; see RANKHERD_FLAVOUR");
  }
  LocalCluster::Options options;
  options.controller_flags = {"--listen", listen.listen};
  if (!listen.dashboard.empty())
    options.controller_flags.push_back("--dashboard=" + listen.dashboard);
  if (listen.insecure) options.controller_flags.emplace_back("--insecure");
  options.agent_flags = {"--slots", absl::StrCat(TotalSlots(spec))};
  if (spec.device() == "cpu") options.agent_flags.emplace_back("--cpu");
  if (share_gpus) options.agent_flags.emplace_back("--share-gpus");
  return options;
}

absl::StatusOr<ExitCode> RunOnLocalCluster(const LocalCluster::Options& options,
                                           const wire::Submission& submission,
                                           const fs::path& folder) {
  RH_ASSIGN(const auto cluster, LocalCluster::Start(options));
  RH_ASSIGN(const ControllerClient client, ControllerClient::For(cluster->address()));
  RH_ASSIGN(const std::string id, client.Submit(submission));
  Console console(stdout);
  console.Say(absl::StrCat("job ", id, ", controller ", cluster->address(), ", run folder ",
                           folder.string()));

  std::atomic<bool> interrupted = false;
  const std::jthread watcher([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      if (!AwaitStopSignal(absl::Milliseconds(50))) continue;
      interrupted = true;
      client.Cancel(id).IgnoreError();  // Without a controller, Follow() fails too.
    }
  });
  const absl::StatusOr<v1::JobStatus> ended = Follow(
      client, {.job = id, .folder = folder, .owns_cluster = true, .interrupted = &interrupted},
      console);
  if (interrupted && (!ended.ok() || ended->state() == "CANCELLED")) {
    std::cerr << "interrupted\n";
    return ExitCode::kInterrupted;
  }
  if (!ended.ok()) {
    return absl::UnavailableError(absl::StrCat("the controller has stopped; see ",
                                               (options.folder / "controller.log").string()));
  }
  return Conclude(*ended);
}

}  // namespace

absl::StatusOr<ExitCode> RunCommand(const JobArguments& arguments, const ListenArguments& listen,
                                    bool share_gpus) {
  HoldStopSignals();
  // When the reader of our output goes, as in `run | head`, the job is cancelled in good order.
  std::signal(SIGPIPE, [](int) { kill(getpid(), SIGTERM); });
  RH_ASSIGN(const JobFile job, LoadJob(arguments));
  RH_ASSIGN(const wire::GrpoRun run, RunWithoutFolder(job, arguments));
  RH_ASSIGN(LocalCluster::Options options, LocalClusterFor(job.spec, listen, share_gpus));
  RH_ASSIGN(const fs::path folder, ChooseRunFolder(arguments, job.spec));
  options.folder = folder / "logs";
  const bool had_logs = Exists(options.folder);
  if (const absl::Status status = MakeFolders(options.folder); !status.ok())
    return Invalid(status.message());
  RH_ASSIGN(const File lock, File::Open(options.folder / "lock", O_WRONLY | O_CREAT));
  if (!lock.TryLock()) return Invalid(folder.string(), " is in use by another `rankherd run`");

  absl::StatusOr<ExitCode> result =
      RunOnLocalCluster(options, GrpoSubmission(job, run, folder, arguments.keep_alive), folder);
  const bool refused =
      result.ok() ? *result == ExitCode::kInvalid : absl::IsInvalidArgument(result.status());
  if (refused && !had_logs && RunFolder::Check(folder, /*resume=*/false).ok()) {
    // No run began, so none is left behind. The second removal spares a folder with anything in it.
    std::error_code ignored;
    fs::remove_all(options.folder, ignored);
    fs::remove(folder, ignored);
  }
  return result;
}

absl::StatusOr<ExitCode> SubmitCommand(const std::string& controller, const JobArguments& arguments,
                                       bool wait) {
  RH_ASSIGN(const JobFile job, LoadJob(arguments));
  RH_ASSIGN(const wire::GrpoRun run, RunWithoutFolder(job, arguments));
  RH_ASSIGN(const ControllerClient client, ControllerClient::For(controller));
  Console console(stderr);
  // The driver checks these again, but by then the job may have queued for hours.
  RH_TRY(JobInputs::Load(job.spec, /*fetch_weights=*/false,
                         [&](const std::string& line) { console.ShowProgress(line); }));
  RH_TRY(client.Status(""));
  RH_ASSIGN(const fs::path folder, ChooseRunFolder(arguments, job.spec));
  if (const absl::Status status = MakeFolders(folder); !status.ok())
    return Invalid(status.message());
  RH_ASSIGN(const std::string id,
            client.Submit(GrpoSubmission(job, run, folder, arguments.keep_alive)));
  console.Say(absl::StrCat("run folder ", folder.string()));
  std::cout << id << "\n" << std::flush;
  if (!wait) return ExitCode::kDone;

  console.Say(absl::StrCat("Ctrl-C only stops the wait; `rankherd cancel ", id, "` stops the job"));
  RH_ASSIGN(const v1::JobStatus ended, Follow(client, {.job = id, .folder = folder}, console));
  return Conclude(ended);
}

}  // namespace rankherd
