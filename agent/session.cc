#include "agent/session.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <iterator>
#include <thread>

#include "absl/random/random.h"
#include "absl/strings/match.h"
#include "absl/synchronization/notification.h"
#include "agent/farewell.h"
#include "common/detached.h"
#include "common/log.h"
#include "common/os/process.h"
#include "common/rpc/batching.h"
#include "common/rpc/rpc.h"
#include "common/status.h"
#include "common/text.h"
#include "common/version.h"

namespace rankherd {
namespace {

constexpr absl::Duration kNodeHeartbeatPeriod = absl::Milliseconds(250);

constexpr std::chrono::seconds kLastWriteTimeout(5);
constexpr absl::Duration kLongestRetryPause = absl::Seconds(1);
// The number of times to try to register under a name that is taken. The name may belong to this
// agent's previous incarnation, which the controller has not yet found to be silent.
constexpr int kMaxNameClashes = 8;

wire::NodeOffer NewOffer(const Node& node) {
  wire::NodeOffer offer;
  offer.set_protocol(kProtocolVersion);
  offer.set_version(FullVersion());
  offer.set_name(node.name);
  offer.set_slots(node.slots);
  offer.set_device(node.gpus > 0 ? "cuda" : "cpu");
  offer.mutable_labels()->insert(node.labels.begin(), node.labels.end());
  offer.set_host(node.host);
  if (node.identity) offer.set_certificate(node.identity->certificate);
  offer.set_incarnation(
      absl::Uniform(absl::BitGen(), int64_t{1}, std::numeric_limits<int64_t>::max()));
  return offer;
}

struct Connection {
  // Returns once `outbox` is closed and empty.
  void WriteAll(Uplink::Outbox& outbox) const {
    for (auto ready = outbox.Take(); !ready.empty(); ready = outbox.Take()) {
      std::deque<wire::AgentMessage> queue(std::make_move_iterator(ready.begin()),
                                           std::make_move_iterator(ready.end()));
      for (; !queue.empty(); queue.pop_front()) {
        BatchFront(queue);
        stream->Write(queue.front());
      }
    }
  }

  std::unique_ptr<wire::Controller::Stub> stub;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientReaderWriter<wire::AgentMessage, wire::AgentCommand>> stream;
};

class AgentSession {
 public:
  AgentSession(const ControllerLink& link, const NodeResources& resources, LoadMonitor& load)
      : link_(link),
        token_(resources.node.token),
        load_(load),
        roster_(resources.roster),
        offer_(NewOffer(resources.node)),
        supervisor_(resources, uplink_) {
    supervisor_.AddSetAside(offer_);
  }

  absl::Status Run(const std::stop_token& stop) {
    absl::Notification over;
    const std::stop_callback on_stop(stop, [this] { over_.request_stop(); });
    const std::stop_callback on_over(over_.get_token(), [&] { over.Notify(); });
    const std::jthread heartbeat_thread([&] { SendHeartbeatsUntil(over); });
    const wire::Farewell farewell = Farewell();
    link_.sweeper.Send(farewell.SerializeAsString()).IgnoreError();
    absl::Status ended = KeepConnecting(over);
    over_.request_stop();
    if (!stop.stop_requested() && !absl::IsAborted(ended)) LetJobsSave(stop);
    if (stop.stop_requested() && offer_.resumes()) SendFarewell(farewell);
    return ended;
  }

 private:
  wire::Farewell Farewell() const {
    wire::Farewell farewell;
    farewell.mutable_departure()->set_node(offer_.name());
    farewell.mutable_departure()->set_incarnation(offer_.incarnation());
    farewell.set_controller(link_.address);
    if (link_.trust) farewell.set_authorities(link_.trust->authorities);
    farewell.set_token(token_);
    return farewell;
  }

  // Asks the jobs on this node to save and stop, and waits for them. Saving a checkpoint does not
  // need the controller.
  void LetJobsSave(const std::stop_token& stop) {
    if (!roster_.CanStillSave()) return;
    RH_LOG(kWarning, "has no controller, so it asks its jobs to save and stop");
    roster_.AskAll();
    for (const absl::Time deadline = absl::Now() + kWindDownTimeout;
         !stop.stop_requested() && roster_.CanStillSave() && absl::Now() < deadline;
         absl::SleepFor(kNodeHeartbeatPeriod))
      supervisor_.RunPeriodicTasks();
  }

  absl::Status KeepConnecting(const absl::Notification& over) {
    absl::Duration pause;
    int clashes = 0;
    for (std::string last_reason; !over.WaitForNotificationWithTimeout(pause);) {
      welcomed_now_ = false;
      absl::Status ended = ServeConnection();
      if (absl::IsAlreadyExists(ended) && ++clashes == kMaxNameClashes)
        return Invalid(ended.message());
      // An agent that has already joined keeps retrying after UNAUTHENTICATED. The controller may
      // have been restarted with the wrong token, and may be restarted again with the right one.
      if (absl::IsInvalidArgument(ended) || absl::IsFailedPrecondition(ended) ||
          absl::IsAborted(ended) || (absl::IsUnauthenticated(ended) && !offer_.resumes()))
        return ended;
      if (welcomed_now_) {
        pause = absl::ZeroDuration();
        last_reason.clear();
      }
      pause = std::clamp(pause * 2, absl::Milliseconds(50), kLongestRetryPause);
      if (over.HasBeenNotified() || std::exchange(last_reason, ended.message()) == ended.message())
        continue;
      RH_LOG(kWarning, "waiting for the controller at ", link_.address,
             offer_.resumes() ? ", while the processes go on: " : ": ", Printable(ended.message()),
             !link_.trust && !offer_.resumes() && !absl::StrContains(ended.message(), "refused")
                 ? "; if it serves TLS, pass --tls-ca"
                 : "");
    }
    return absl::DeadlineExceededError(
        absl::StrCat("it has not been heard for ", Rounded(link_.timeout)));
  }

  absl::Status ServeConnection() {
    const auto connection = std::make_shared<Connection>();
    // Each connection gets a new channel, so that the controller's name is resolved again.
    connection->stub = wire::Controller::NewStub(OpenChannel(link_.address, link_.trust));
    PresentToken(connection->context, token_);
    const std::stop_callback cancel(over_.get_token(), [&] { connection->context.TryCancel(); });
    connection->stream = connection->stub->Attach(&connection->context);
    const std::shared_ptr<Uplink::Outbox> outbox = uplink_.Connect(offer_);
    const std::future<void> written = RunDetached([writing = connection, outbox]() mutable {
      // The reader's thread should be the one that frees the connection.
      std::exchange(writing, nullptr)->WriteAll(*outbox);
    });
    for (wire::AgentCommand command; connection->stream->Read(&command);) {
      heard_ = true;
      Unbatch(command, [&](const wire::AgentCommand& part) {
        if (uplink_.Accept(part)) Execute(part);
      });
    }
    roster_.set_has_controller(false);
    outbox->Close();
    // Even on a cancelled stream, a write goes on waiting for a socket whose peer has vanished.
    if (written.wait_for(kLastWriteTimeout) != std::future_status::ready)
      return absl::UnavailableError("the connection takes no more data");
    return FromGrpc(connection->stream->Finish());
  }

  void Execute(const wire::AgentCommand& command) {
    if (command.has_welcome()) {
      RH_LOG(kInfo, offer_.resumes() ? "is back with" : "joined", " the controller at ",
             link_.address);
      offer_.set_resumes(true);
      welcomed_now_ = true;
      roster_.set_has_controller(true);
      SendHeartbeat(/*with_load=*/true, /*wants_reply=*/false);
    } else if (command.has_keep()) {
      *offer_.mutable_secrets() = command.keep();
    } else {
      supervisor_.Execute(command);
    }
  }

  void SendHeartbeatsUntil(const absl::Notification& over) {
    // Heartbeats and the timeout start only once the controller has answered for the first time.
    while (!heard_ && !over.WaitForNotificationWithTimeout(kNodeHeartbeatPeriod)) {
    }
    ObserverClock clock(absl::Now());
    absl::Duration silence;
    for (int64_t beat = 0; !over.HasBeenNotified(); ++beat) {
      silence += clock.Advance(absl::Now());
      if (heard_.exchange(false)) silence = absl::ZeroDuration();
      if (silence > link_.timeout) over_.request_stop();
      const bool on_the_second = beat % (absl::Seconds(1) / kNodeHeartbeatPeriod) == 0;
      if (on_the_second) supervisor_.RunPeriodicTasks();
      SendHeartbeat(/*with_load=*/on_the_second,
                    /*wants_reply=*/silence > link_.timeout / 10);
      over.WaitForNotificationWithTimeout(kNodeHeartbeatPeriod);
    }
  }

  void SendHeartbeat(bool with_load, bool wants_reply) {
    wire::AgentMessage message;
    wire::Heartbeat& heartbeat = *message.mutable_heartbeat();
    heartbeat.set_wants_reply(wants_reply);
    if (with_load) *heartbeat.mutable_load() = load_.Latest();
    supervisor_.AddVitals(heartbeat);
    uplink_.SendOnce(std::move(message));
  }

  const ControllerLink& link_;
  const std::string& token_;
  LoadMonitor& load_;
  SaveRoster& roster_;
  std::stop_source over_;
  std::atomic<bool> heard_ = false;

  // Only the thread that connects to the controller uses these two members.
  wire::NodeOffer offer_;
  bool welcomed_now_ = false;

  Uplink uplink_;
  Supervisor supervisor_;
};

}  // namespace

absl::Status RunSession(const ControllerLink& link, const NodeResources& resources,
                        LoadMonitor& load, const std::stop_token& stop) {
  return AgentSession(link, resources, load).Run(stop);
}

}  // namespace rankherd
