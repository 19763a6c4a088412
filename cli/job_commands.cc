// This file implements `rankherd run`, `eval` and `submit`, which submit a job file to a
// controller and follow the job to its end.
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <iostream>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/controller_client.h"
#include "cli/default_folder.h"
#include "cli/follow.h"
#include "cli/local_cluster.h"
#include "cli/remote_paths.h"
#include "cli/served_model.h"
#include "cli/stop_signals.h"
#include "cli/submission.h"
#include "common/os/process.h"
#include "common/rpc/token.h"
#include "common/run_files.h"
#include "common/status.h"
#include "common/text.h"
#include "job/files/shipped_files.h"
#include "job/gangs.h"
#include "job/job_file.h"
#include "training/data/inputs.h"
#include "training/run/run_folder.h"
#include "training/run/start_requests.h"

namespace rankherd {
namespace {

absl::StatusOr<fs::path> ChooseRunFolder(const LoadedJob& loaded) {
  return loaded.folder.empty() ? NewRunFolder(loaded.job.spec.name()) : fs::path(loaded.folder);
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
  RH_ASSIGN(LocalCluster::Options options, AgentOptionsFor(spec, TotalSlots(spec), share_gpus));
  options.controller_flags = {"--listen", listen.listen};
  if (!listen.dashboard.empty())
    options.controller_flags.push_back("--dashboard=" + listen.dashboard);
  if (!listen.tls_certificate.empty()) {
    options.controller_flags.insert(
        options.controller_flags.end(),
        {"--tls-cert", listen.tls_certificate, "--tls-key", listen.tls_key});
  }
  if (listen.insecure) options.controller_flags.emplace_back("--insecure");
  return options;
}

absl::StatusOr<v1::JobStatus> FollowOwnJob(LocalCluster& cluster, const ControllerClient& client,
                                           const std::string& id, const fs::path& folder,
                                           StopSignals& signals) {
  Console console(stdout);
  console.Say(absl::StrCat("job ", id, ", controller ", cluster.address(), ", run folder ",
                           folder.string()));
  if (const auto link = client.DashboardLink(id); link.ok()) console.Say("dashboard " + *link);
  const std::jthread watcher([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      // A failed Cancel() can be ignored, because Follow() also fails if the controller is gone.
      if (const auto save = signals.Await(absl::Milliseconds(50)))
        client.Cancel(id, *save).IgnoreError();
      if (cluster.ContinueStoppedAgent())
        std::cerr << "warning: the agent was stopped by a signal, and has been continued\n";
    }
  });
  return Follow(
      client,
      {.job = id, .folder = folder, .owns_cluster = true, .interrupted = &signals.interrupted()},
      console);
}

absl::StatusOr<ExitCode> RunOnLocalCluster(const LocalCluster::Options& options,
                                           const wire::Submission& submission,
                                           const fs::path& folder, bool has_steps) {
  RH_ASSIGN(auto cluster, LocalCluster::Start(options));
  RH_ASSIGN(const ControllerClient client, ControllerClient::For({cluster->address()}));
  RH_ASSIGN(const std::string id, client.Submit(submission));
  StopSignals signals(has_steps);
  const absl::StatusOr<v1::JobStatus> ended = FollowOwnJob(*cluster, client, id, folder, signals);
  if (!ended.ok()) {
    std::cerr << "the controller has failed, so the job is asked to save its last finished step\n";
    cluster->SaveWithoutController(
        [&] { return signals.Await(absl::Milliseconds(20)).value_or(true); });
  }
  cluster.reset();
  // The controller normally removes the job's own folder, but it may have been stopped too early.
  RemoveTree(JobFolderIn(folder, id)).IgnoreError();
  // Ctrl-C is also how the user ends a failed job that --keep-alive holds. In that case the exit
  // code reports the failure and not an interruption.
  const bool was_kept = submission.keep_alive() && ended.ok() && ended->has_error();
  if (signals.interrupted() && !was_kept && (!ended.ok() || ended->state() != "SUCCEEDED")) {
    std::cerr << (ended.ok() && ended->resumable() && has_steps
                      ? "interrupted; --resume goes on with the job\n"
                      : "interrupted\n");
    return ExitCode::kInterrupted;
  }
  if (!ended.ok()) {
    return absl::UnavailableError(absl::StrCat("the controller has stopped; see ",
                                               (options.folder / "controller.log").string()));
  }
  return Conclude(*ended);
}

// Renames any agent.log or controller.log of the user's in `logs`, so that `rankherd run` does not
// write into them. Call this only for a folder that `rankherd run` has never used.
absl::Status SetAsideUsersLogs(const fs::path& logs) {
  for (const char* name : {"agent.log", "controller.log"}) {
    if (!Exists(logs / name)) continue;
    const fs::path aside = UnusedPath(logs / absl::StrCat(name, ".earlier"));
    RH_TRY(Rename(logs / name, aside));
    std::cerr << OneLine(absl::StrCat((logs / name).string(), " is now ", aside.string())) << "\n";
  }
  return absl::OkStatus();
}

std::atomic<int> signal_to_submit = 0;

// Follows a submitted job to its end. SIGUSR1 asks the job to save and stop. SIGTERM ends only this
// command, unless the job was also signalled and is saving, in which case the command keeps
// waiting.
absl::StatusOr<ExitCode> FollowSubmitted(const ControllerClient& client,
                                         const FollowOptions& followed, Console& console) {
  std::signal(SIGTERM, [](int) { signal_to_submit = SIGTERM; });
  for (const int signal : kWarningSignals)
    std::signal(signal, [](int) { signal_to_submit = SIGUSR1; });
  const std::jthread watcher([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); absl::SleepFor(absl::Milliseconds(20))) {
      const int signal = signal_to_submit.exchange(0);
      if (signal == SIGUSR1) client.Cancel(followed.job, /*save=*/true).IgnoreError();
      if (signal != SIGTERM) continue;
      std::signal(SIGTERM, SIG_DFL);
      absl::SleepFor(kWindDownReportWait);
      const absl::StatusOr<wire::JobUpdate> update = client.Watch(followed.job, /*next_note=*/-1);
      if (!stop.stop_requested() && !(update.ok() && update->winding_down())) raise(SIGTERM);
    }
  });
  RH_ASSIGN(const v1::JobStatus ended, Follow(client, followed, console));
  return Conclude(ended);
}

absl::StatusOr<ExitCode> RunLoaded(const LoadedJob& loaded, const JobArguments& arguments,
                                   const ListenArguments& listen, bool share_gpus) {
  const JobFile& job = loaded.job;
  RH_ASSIGN(const wire::RunRequest run, RunRequestOf(loaded, arguments));
  RH_TRY(CheckPrograms(job.spec));
  RH_ASSIGN(LocalCluster::Options options, LocalClusterFor(job.spec, listen, share_gpus));
  RH_ASSIGN(const fs::path folder, ChooseRunFolder(loaded));
  options.folder = folder / "logs";
  const bool had_logs = Exists(options.folder);
  if (const absl::Status status = MakeFolders(options.folder); !status.ok())
    return Invalid(status.message());
  if (!Exists(options.folder / "lock")) RH_TRY(SetAsideUsersLogs(options.folder));
  RH_ASSIGN(const File lock, File::Open(options.folder / "lock", O_WRONLY | O_CREAT));
  if (!lock.TryLock()) return Invalid(folder.string(), " is in use by another `rankherd run`");

  wire::Submission submission = SubmissionOf(job, run, folder, arguments.keep_alive);
  submission.mutable_recovery()->set_fixed_nodes(true);
  RecordStartRequest(folder, run);
  absl::StatusOr<ExitCode> result =
      RunOnLocalCluster(options, submission, folder, !arguments.evaluates);
  const bool refused =
      result.ok() ? *result == ExitCode::kInvalid : absl::IsInvalidArgument(result.status());
  if (refused) ForgetStartRequest(folder, run);
  if (refused && !had_logs && RunFolder::Check(folder, /*resume=*/false).ok()) {
    // The job was rejected before a run began, so its logs and its folder are removed. rmdir()
    // leaves the folder alone if anything else is in it.
    RemoveTree(options.folder).IgnoreError();
    rmdir(folder.c_str());
  }
  return result;
}

}  // namespace

absl::StatusOr<ExitCode> RunCommand(const JobArguments& arguments, const ListenArguments& listen,
                                    bool share_gpus) {
  RH_ASSIGN(const LoadedJob loaded, LoadJob(arguments));
  PrintWarnings(loaded.job);
  StopSignals::Hold();
  return RunLoaded(loaded, arguments, listen, share_gpus);
}

absl::StatusOr<ExitCode> EvalCommand(JobArguments arguments, const ListenArguments& listen,
                                     bool share_gpus) {
  arguments.evaluates = true;
  RH_ASSIGN(LoadedJob loaded, LoadJob(arguments));
  PrintWarnings(loaded.job);
  StopSignals::Hold();
  RH_ASSIGN(const fs::path scratch, MakeScratchFolder("eval"));
  const absl::Cleanup remove_scratch = [&] { RemoveTree(scratch).IgnoreError(); };
  v1::JobSpec& spec = loaded.job.spec;
  // The driver loads training data in any case, for which the validation data stands in.
  spec.mutable_data()->set_train(spec.data().validation());
  *spec.mutable_data()->mutable_more_train() = spec.data().more_validation();
  std::cout << OneLine("scoring " + spec.model()) << "\n" << std::flush;
  RH_ASSIGN(const std::string trained, TrainedModelIn(spec.model(), scratch));
  if (!trained.empty()) {
    // A trained model already has whatever its job started from.
    spec.set_model(trained);
    const auto names_adapter = [](const std::string& given) {
      return given.starts_with("policy.") && absl::StrContains(given, "adapter");
    };
    if (std::ranges::none_of(arguments.overrides, names_adapter))
      spec.mutable_policy()->clear_lora();
    spec.mutable_checkpoint()->clear_start_from();
  }
  return RunLoaded(loaded, arguments, listen, share_gpus);
}

absl::StatusOr<ExitCode> SubmitCommand(const Endpoint& endpoint, const JobArguments& arguments,
                                       bool wait) {
  RH_ASSIGN(const LoadedJob loaded, LoadJob(arguments));
  PrintWarnings(loaded.job);
  const JobFile& job = loaded.job;
  RH_ASSIGN(wire::RunRequest run, RunRequestOf(loaded, arguments));
  RH_ASSIGN(const ControllerClient client, ControllerClient::For(endpoint));
  Console console(stderr);
  if (HasInputsOnlyOnNodes(client, job.spec)) {
    console.Say(
        "some inputs are only on the nodes, so the model and the data are checked when the job "
        "starts");
  } else {
    // The inputs are checked before submitting. The driver checks them again, but by then the job
    // may have been queued for hours.
    RH_TRY(CheckPrograms(job.spec));
    if (HasModel(job.spec)) {
      RH_TRY(JobInputs::Load(job.spec, {},
                             [&](const std::string& line) { console.ShowProgress(line); }));
    }
  }
  RH_ASSIGN(const std::vector<std::string> notices, PackFiles(run, job.secrets));
  for (const std::string& notice : notices) console.Say(notice);
  RH_TRY(client.Introduce());
  RH_ASSIGN(fs::path folder, ChooseRunFolder(loaded));
  const bool is_new = loaded.folder.empty();
  RH_ASSIGN(const bool is_here, PrepareRunFolder(client, job.spec, folder, is_new));
  // If the nodes are to create the folder, nothing on this machine reserves its name. A new folder
  // then gets a random suffix, so that the next job does not choose the same one.
  if (is_new && !is_here && arguments.resume)
    return Invalid("there is no run of this job under runs/ here; name its folder with --out");
  if (is_new && !is_here) folder += "-" + RandomSecret().substr(0, 6);

  const bool is_recorded = is_here && RecordStartRequest(folder, run);
  const absl::StatusOr<std::string> submitted =
      client.Submit(SubmissionOf(job, run, folder, arguments.keep_alive));
  if (!submitted.ok() && is_recorded) ForgetStartRequest(folder, run);
  RH_ASSIGN(const std::string id, submitted);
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
