// `run` and `submit`: from a job file to a submission, and from there to the job's end.
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <iostream>
#include <thread>

#include "absl/time/clock.h"
#include "agent/gpus.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/controller_client.h"
#include "cli/follow.h"
#include "cli/local_cluster.h"
#include "cli/remote_paths.h"
#include "cli/submission.h"
#include "common/process.h"
#include "common/status.h"
#include "common/text.h"
#include "common/token.h"
#include "plan/gangs.h"
#include "plan/job_file.h"
#include "training/inputs.h"
#include "training/run_folder.h"
#include "training/shipped_files.h"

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

absl::StatusOr<fs::path> ChooseRunFolder(const JobArguments& arguments, const v1::JobSpec& spec) {
  if (!arguments.out.empty()) {
    const fs::path folder = fs::absolute(arguments.out);
    return folder.has_filename() ? folder : folder.parent_path();
  }
  RH_ASSIGN(fs::path folder, DefaultRunFolder(spec, arguments.resume));
  RH_TRY(RunFolder::Check(folder, arguments.resume));
  return folder;
}

ExitCode Conclude(const v1::JobStatus& job) {
  if (job.state() == "SUCCEEDED") return ExitCode::kDone;
  if (job.resumable()) {
    std::cerr << "the job has stopped; --resume goes on with it\n";
    return ExitCode::kResumable;
  }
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
  if (!listen.tls_certificate.empty()) {
    options.controller_flags.insert(
        options.controller_flags.end(),
        {"--tls-cert", listen.tls_certificate, "--tls-key", listen.tls_key});
  }
  if (listen.insecure) options.controller_flags.emplace_back("--insecure");
  options.agent_flags = {"--slots", absl::StrCat(TotalSlots(spec))};
  if (spec.device() == "cpu") options.agent_flags.emplace_back("--cpu");
  // This machine is the only node, so it is whatever the job asks for.
  for (const auto& [name, value] : spec.scheduling().labels().fields())
    options.agent_flags.push_back(absl::StrCat("--label=", name, "=", value.string_value()));
  if (share_gpus) options.agent_flags.emplace_back("--share-gpus");
  return options;
}

absl::StatusOr<ExitCode> RunOnLocalCluster(const LocalCluster::Options& options,
                                           const wire::Submission& submission,
                                           const fs::path& folder) {
  RH_ASSIGN(const auto cluster, LocalCluster::Start(options));
  RH_ASSIGN(const ControllerClient client, ControllerClient::For({cluster->address()}));
  RH_ASSIGN(const std::string id, client.Submit(submission));
  Console console(stdout);
  console.Say(absl::StrCat("job ", id, ", controller ", cluster->address(), ", run folder ",
                           folder.string()));

  if (const auto link = client.DashboardLink(id); link.ok()) console.Say("dashboard " + *link);

  std::atomic<bool> interrupted = false;
  const std::jthread watcher([&](const std::stop_token& stop) {
    for (bool terminated = false; !stop.stop_requested();) {
      const int signal = AwaitStopSignal(absl::Milliseconds(50));
      if (signal == 0) continue;
      const bool save =
          signal == SIGUSR1 || (signal == SIGTERM && !std::exchange(terminated, true));
      if (!save) interrupted = true;
      client.Cancel(id, save).IgnoreError();  // Without a controller, Follow() fails too.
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

std::atomic<int> signal_to_submit = 0;

// SIGUSR1 asks the job to save and stop. SIGTERM ends only this wait, unless the job has had it
// too.
absl::StatusOr<ExitCode> FollowSubmitted(const ControllerClient& client, const Followed& followed,
                                         Console& console) {
  for (const int signal : {SIGTERM, SIGUSR1})
    std::signal(signal, [](int got) { signal_to_submit = got; });
  const std::jthread watcher([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); absl::SleepFor(absl::Milliseconds(20))) {
      const int signal = signal_to_submit.exchange(0);
      if (signal == SIGUSR1) client.Cancel(followed.job, /*save=*/true).IgnoreError();
      if (signal != SIGTERM) continue;
      std::signal(SIGTERM, SIG_DFL);
      absl::SleepFor(kWindDownNews);
      const absl::StatusOr<wire::JobUpdate> update = client.Watch(followed.job, /*next_note=*/-1);
      if (!stop.stop_requested() && !(update.ok() && update->winding_down())) raise(SIGTERM);
    }
  });
  RH_ASSIGN(const v1::JobStatus ended, Follow(client, followed, console));
  return Conclude(ended);
}

}  // namespace

absl::StatusOr<ExitCode> RunCommand(const JobArguments& arguments, const ListenArguments& listen,
                                    bool share_gpus) {
  HoldStopSignals();
  // When the reader of our output goes, as in `run | head`, the job is cancelled in good order.
  std::signal(SIGPIPE, [](int) { kill(getpid(), SIGINT); });
  RH_ASSIGN(const JobFile job, LoadJob(arguments));
  RH_ASSIGN(const wire::RunRequest run, RunRequestOf(job, arguments));
  RH_TRY(CheckPrograms(job.spec));
  RH_ASSIGN(LocalCluster::Options options, LocalClusterFor(job.spec, listen, share_gpus));
  RH_ASSIGN(const fs::path folder, ChooseRunFolder(arguments, job.spec));
  options.folder = folder / "logs";
  const bool had_logs = Exists(options.folder);
  if (const absl::Status status = MakeFolders(options.folder); !status.ok())
    return Invalid(status.message());
  RH_ASSIGN(const File lock, File::Open(options.folder / "lock", O_WRONLY | O_CREAT));
  if (!lock.TryLock()) return Invalid(folder.string(), " is in use by another `rankherd run`");

  wire::Submission submission = SubmissionOf(job, run, folder, arguments.keep_alive);
  submission.mutable_recovery()->set_fixed_nodes(true);
  absl::StatusOr<ExitCode> result = RunOnLocalCluster(options, submission, folder);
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

absl::StatusOr<ExitCode> SubmitCommand(const Endpoint& endpoint, const JobArguments& arguments,
                                       bool wait) {
  RH_ASSIGN(const JobFile job, LoadJob(arguments));
  RH_ASSIGN(wire::RunRequest run, RunRequestOf(job, arguments));
  RH_ASSIGN(const ControllerClient client, ControllerClient::For(endpoint));
  Console console(stderr);
  if (HasInputsOnlyOnNodes(client, job.spec)) {
    console.Say(
        "some inputs are only on the nodes, so the model and the data are checked when the job "
        "starts");
  } else {
    // The driver checks these again, but by then the job may have queued for hours.
    RH_TRY(CheckPrograms(job.spec));
    if (HasModel(job.spec)) {
      RH_TRY(JobInputs::Load(job.spec, /*fetch_weights=*/false, /*needs=*/{},
                             [&](const std::string& line) { console.ShowProgress(line); }));
    }
  }
  RH_ASSIGN(const std::vector<std::string> notices, PackFiles(run, job.Secrets()));
  for (const std::string& notice : notices) console.Say(notice);
  RH_TRY(client.Introduce());
  RH_ASSIGN(fs::path folder, ChooseRunFolder(arguments, job.spec));
  const bool is_new = arguments.out.empty() && !arguments.resume;
  RH_ASSIGN(const bool is_here, PrepareRunFolder(client, job.spec, folder, is_new));
  // No folder here keeps that name from the next job.
  if (is_new && !is_here) folder += "-" + RandomSecret().substr(0, 6);

  RH_ASSIGN(const std::string id,
            client.Submit(SubmissionOf(job, std::move(run), folder, arguments.keep_alive)));
  console.Say(
      absl::StrCat("run folder ", folder.string(), is_here ? "" : ", to be made by the nodes"));
  std::cout << id << "\n" << std::flush;
  if (!wait) {
    const absl::StatusOr<wire::JobUpdate> first = client.Watch(id, /*next_note=*/-1);
    if (first.ok() && first->status().state() == "PENDING")
      console.Say("waiting for " + first->status().waiting_for());
    return ExitCode::kDone;
  }
  console.Say(absl::StrCat("Ctrl-C only stops the wait; `rankherd cancel ", id, "` stops the job"));
  return FollowSubmitted(client, {.job = id, .folder = is_here ? folder : fs::path()}, console);
}

}  // namespace rankherd
