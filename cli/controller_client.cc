#include "cli/controller_client.h"

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "common/rpc/token.h"
#include "common/rpc/unary_call.h"
#include "common/status.h"
#include "common/text.h"
#include "re2/re2.h"

namespace rankherd {

using Calls = class wire::Controller::Stub::async;

constexpr absl::Duration kCallTimeout = absl::Seconds(15);

struct ControllerClient::Connection {
  template <class Request, class Reply>
  absl::StatusOr<Reply> Call(UnaryMethod<Calls, Request, Reply> method, Request request) const {
    absl::StatusOr<Reply> reply = CallUnary(stub, method, std::move(request), token, kCallTimeout);
    if (reply.ok()) return reply;
    const absl::Status& status = reply.status();
    if (absl::IsDeadlineExceeded(status)) {
      return absl::DeadlineExceededError(absl::StrCat(
          "the controller at ", address, " did not answer in ", Rounded(kCallTimeout)));
    }
    if (absl::IsUnavailable(status) && uses_tls &&
        RE2::PartialMatch(status.message(), "(?i)ssl|certificate|verification")) {
      return absl::FailedPreconditionError(
          absl::StrCat("TLS with the controller at ", address,
                       " has failed; check that it serves TLS, and that its certificate is for "
                       "that name and from the authority of --tls-ca: ",
                       status.message()));
    }
    if (absl::IsUnavailable(status) || absl::IsCancelled(status)) {
      const bool hung_up = !uses_tls && !absl::StrContains(status.message(), "refused");
      return absl::UnavailableError(
          absl::StrCat("no controller answers at ", address,
                       "; start one, or name yours with --controller or RANKHERD_CONTROLLER",
                       hung_up ? ". If it serves TLS, pass --tls-ca" : ""));
    }
    return status;
  }

  bool uses_tls = false;
  std::string address;
  std::string token;
  std::shared_ptr<wire::Controller::Stub> stub;
};

namespace {

constexpr absl::Duration kRetryPause = absl::Milliseconds(200);
constexpr absl::Duration kSubmitRetryTimeout = absl::Seconds(20);
constexpr absl::Duration kFollowRetryTimeout = absl::Minutes(5);

// Returns whether `status` means that the controller is down, paused or out of threads.
bool IsControllerUnavailable(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ||
         absl::IsResourceExhausted(status);
}

wire::JobId IdOf(const std::string& job) {
  wire::JobId id;
  id.set_id(job);
  return id;
}

wire::StatusRequest StatusOfJob(const std::string& job, bool brief) {
  wire::StatusRequest request;
  request.set_job(ValidUtf8(job));
  request.set_brief(brief);
  return request;
}

}  // namespace

absl::StatusOr<ControllerClient> ControllerClient::For(const Endpoint& endpoint) {
  RH_ASSIGN(const Address parsed, Address::Parse(endpoint.address));
  RH_ASSIGN(const std::optional<TlsTrust> trust, TrustOf(endpoint));
  auto connection = std::make_shared<Connection>();
  connection->address = parsed.ToString();
  connection->uses_tls = trust.has_value();
  RH_ASSIGN(connection->token, LoadToken());
  connection->stub = wire::Controller::NewStub(OpenChannel(connection->address, trust));
  return ControllerClient(std::move(connection));
}

absl::StatusOr<std::string> ControllerClient::Submit(wire::Submission submission) const {
  submission.set_key(RandomSecret());
  if (submission.ByteSizeLong() > kMaxRequestBytes)
    return Invalid("a submission has at most ", kMaxRequestBytes >> 20, " MiB");
  for (const absl::Time deadline = absl::Now() + kSubmitRetryTimeout;;
       absl::SleepFor(kRetryPause)) {
    const absl::StatusOr<wire::JobId> id = connection_->Call(&Calls::Submit, submission);
    if (id.ok()) return id->id();
    if (!IsControllerUnavailable(id.status())) return id.status();
    if (absl::Now() > deadline) {
      return Prefixed("it is not known whether the job was accepted; `rankherd status` will tell",
                      id.status());
    }
  }
}

absl::Status ControllerClient::Cancel(const std::string& job, bool save) const {
  wire::CancelRequest request;
  request.set_id(ValidUtf8(job));
  request.set_save(save);
  return connection_->Call(&Calls::Cancel, request).status();
}

absl::Status ControllerClient::Drain(const wire::DrainRequest& request) const {
  return connection_->Call(&Calls::Drain, request).status();
}

absl::StatusOr<v1::ClusterStatus> ControllerClient::Status(const std::string& job) const {
  return connection_->Call(&Calls::Status, StatusOfJob(job, /*brief=*/false));
}

absl::StatusOr<v1::ClusterStatus> ControllerClient::BriefStatus(const std::string& job) const {
  return connection_->Call(&Calls::Status, StatusOfJob(job, /*brief=*/true));
}

absl::StatusOr<wire::JobUpdate> ControllerClient::Watch(const std::string& job,
                                                        int64_t next_note) const {
  wire::WatchRequest request;
  request.set_job(job);
  request.set_next_note(next_note);
  return connection_->Call(&Calls::Watch, request);
}

absl::StatusOr<wire::LogChunk> ControllerClient::ReadLog(const std::string& job,
                                                         const std::string& actor,
                                                         int64_t offset) const {
  wire::LogRequest request;
  request.set_job(job);
  request.set_actor(actor);
  request.set_offset(offset);
  return connection_->Call(&Calls::ReadLog, request);
}

absl::StatusOr<wire::Stacks> ControllerClient::ReadStacks(const std::string& job) const {
  return connection_->Call(&Calls::ReadStacks, IdOf(job));
}

absl::StatusOr<wire::Inspections> ControllerClient::InspectNodes(
    const wire::Inspects& inspects) const {
  return connection_->Call(&Calls::InspectNodes, inspects);
}

absl::StatusOr<wire::ControllerFacts> ControllerClient::Introduce() const {
  return connection_->Call(&Calls::Introduce, google::protobuf::Empty());
}

absl::StatusOr<std::string> ControllerClient::DashboardLink(const std::string& job) const {
  RH_ASSIGN(const wire::ControllerFacts facts, Introduce());
  const std::string& url = facts.dashboard_url();
  if (url.empty())
    return absl::FailedPreconditionError(
        "the controller serves no dashboard; start it with --dashboard HOST:PORT");
  const size_t host = url.find("//") + 2;
  RH_ASSIGN(Address address, Address::Parse(url.substr(host)));
  if (address.IsWildcard()) address.host = Address::Parse(connection_->address)->host;
  // The key goes in the URL's fragment, because a browser never sends the fragment to a server.
  return absl::StrCat(url.substr(0, host), address.ToString(), "/#",
                      job.empty() ? "" : "job=" + job + "&", "key=", facts.view_key());
}

absl::Status RetryWhileUnavailable(absl::FunctionRef<absl::Status()> call, Console& console,
                                   absl::FunctionRef<bool(const absl::Status&)> give_up) {
  // The waiting time is summed from the attempts and not read from a clock, because this process
  // itself may have been suspended.
  absl::Duration waited;
  for (int attempt = 1;; ++attempt, absl::SleepFor(kRetryPause)) {
    absl::Status status = call();
    waited += absl::IsDeadlineExceeded(status) ? kCallTimeout : kRetryPause;
    if (!IsControllerUnavailable(status) || waited > kFollowRetryTimeout || give_up(status))
      return status;
    if (attempt == 2) console.Say("warning: the controller does not answer; still waiting for it");
  }
}

}  // namespace rankherd
