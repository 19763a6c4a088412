// This file implements `rankherd serve` and `rankherd chat`, which run the driver rankherd-serve on
// a cluster of their own.
#include <cstdlib>
#include <future>
#include <iostream>
#include <thread>

#include "cli/chat.h"
#include "cli/commands.h"
#include "cli/follow.h"
#include "cli/local_cluster.h"
#include "cli/served_model.h"
#include "cli/stop_signals.h"
#include "cli/submission.h"
#include "common/actor_names.h"
#include "common/detached.h"
#include "common/rpc/tls.h"
#include "common/rpc/token.h"
#include "common/status.h"

namespace rankherd {
namespace {

absl::StatusOr<wire::ServeRequest> ServeRequestFor(const ListenArguments& listen) {
  RH_ASSIGN(const Address address, Address::Parse(listen.listen));
  RH_ASSIGN(const std::optional<TlsIdentity> identity, listen.LoadIdentity());
  RH_TRY(CheckExposure(address.host, identity || listen.insecure));
  wire::ServeRequest request;
  request.set_host(address.host);
  request.set_port(address.port);
  if (!identity) return request;
  request.set_tls_certificate(fs::absolute(listen.tls_certificate).string());
  request.set_tls_key(fs::absolute(listen.tls_key).string());
  return request;
}

wire::Submission ServingSubmission(const JobFile& job, const wire::ServeRequest& request,
                                   const fs::path& folder) {
  wire::Submission submission = BareSubmissionOf(job);
  submission.set_name("serve");
  submission.set_driver("rankherd-serve");
  submission.set_argument(request.SerializeAsString());
  submission.set_error_file((folder / "errors.jsonl").string());
  submission.set_keeps_error_file(true);
  submission.mutable_recovery()->set_fixed_nodes(true);
  submission.mutable_recovery()->add_resident_gangs(kConversationRole);
  (*submission.mutable_memory_hints())["rollout"] =
      "Lower rollout.memory_fraction, or shard the model with rollout.parallel.tp.";
  const Mesh mesh = RolloutMesh(job.spec);
  wire::Submission::Reservation& reservation = *submission.add_reservations();
  reservation.set_gang("rollout");
  reservation.set_slots(mesh.ranks());
  reservation.set_together(mesh.tp);
  (*reservation.mutable_meshes())["rollout"] = mesh.ToMessage();
  return submission;
}

// The thread is detached, because nothing can wake it while it reads the terminal.
std::future<absl::Status> StartChat(const std::string& url, const std::string& token) {
  return RunDetached([url, token] { return Chat(url, token); });
}

// Serves until a signal comes, or until the chat ends if there is one. The logs go into `folder`.
absl::StatusOr<ExitCode> ServeIn(const fs::path& folder, const ServeArguments& arguments,
                                 wire::ServeRequest request, bool chats) {
  RH_ASSIGN(Setting settings, SettingsForServing(arguments.source, folder));
  RH_ASSIGN(const JobFile job, LoadServingJob(std::move(settings), arguments.overrides));
  *request.mutable_job() = job.spec;
  request.set_url_file((folder / "url").string());
  RH_ASSIGN(const std::string token, LoadToken());
  RH_ASSIGN(LocalCluster::Options options,
            AgentOptionsFor(job.spec, RolloutMesh(job.spec).ranks(), arguments.share_gpus));
  options.folder = folder / "logs";
  options.controller_flags = {"--listen", absl::StrCat(kLoopbackHost, ":0")};
  RH_ASSIGN(const auto cluster, LocalCluster::Start(options));
  RH_ASSIGN(const ControllerClient client, ControllerClient::For({cluster->address()}));
  RH_ASSIGN(const std::string id, client.Submit(ServingSubmission(job, request, folder)));

  Console console(chats ? stderr : stdout);
  if (!chats) {
    console.Say(absl::StrCat("job ", id, ", controller ", cluster->address(),
                             "; the API key is RANKHERD_TOKEN, or the file rankherd/token under "
                             "~/.config"));
  }
  StopSignals signals(/*has_steps=*/false);
  std::future<absl::Status> chat;
  const auto chat_has_ended = [&] {
    return chat.valid() && chat.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  };
  std::jthread watcher([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      // A failed Cancel() can be ignored, because Follow() also fails if the controller is gone.
      if (signals.Await(absl::Milliseconds(50)).has_value() || chat_has_ended())
        client.Cancel(id, /*save=*/false).IgnoreError();
      cluster->ContinueStoppedAgent();
      if (!chats || chat.valid()) continue;
      if (const auto url = ReadFile(request.url_file(), 4096); url.ok())
        chat = StartChat(*url, token);
    }
  });
  RH_ASSIGN(const v1::JobStatus ended, Follow(client,
                                              {.job = id,
                                               .folder = folder,
                                               .owns_cluster = true,
                                               .interrupted = &signals.interrupted()},
                                              console));
  watcher = {};
  if (ended.has_error())
    return ended.error().kind() == v1::Error::INVALID_JOB ? ExitCode::kInvalid : ExitCode::kFailed;
  if (chat_has_ended()) RH_TRY(chat.get());
  return ExitCode::kDone;
}

absl::StatusOr<ExitCode> ServeInNewFolder(const ServeArguments& arguments,
                                          const ListenArguments& listen, bool chats) {
  RH_ASSIGN(wire::ServeRequest request, ServeRequestFor(listen));
  StopSignals::Hold();
  RH_ASSIGN(const fs::path folder, MakeScratchFolder("serve"));
  absl::StatusOr<ExitCode> result = ServeIn(folder, arguments, std::move(request), chats);
  const bool keeps_logs = result.ok() && *result == ExitCode::kFailed;
  RemoveTree(keeps_logs ? folder / "model" : folder).IgnoreError();
  if (keeps_logs) std::cerr << "the logs are in " << folder.string() << "/logs\n";
  return result;
}

}  // namespace

absl::StatusOr<ExitCode> ServeCommand(const ServeArguments& arguments,
                                      const ListenArguments& listen) {
  return ServeInNewFolder(arguments, listen, /*chats=*/false);
}

absl::StatusOr<ExitCode> ChatCommand(const ServeArguments& arguments) {
  return ServeInNewFolder(arguments, {.listen = absl::StrCat(kLoopbackHost, ":0"), .dashboard = ""},
                          /*chats=*/true);
}

}  // namespace rankherd
