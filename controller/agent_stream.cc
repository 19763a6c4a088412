#include "controller/agent_stream.h"

#include <algorithm>
#include <deque>
#include <iterator>
#include <optional>

#include "common/rpc/batching.h"
#include "common/status.h"
#include "common/version.h"

namespace rankherd {
namespace {

class AgentStream final : public AgentReactor, public AgentConnection {
 public:
  AgentStream(grpc::CallbackServerContext& context, ControllerShell& shell)
      : context_(context), shell_(shell) {}

  void Begin(std::shared_ptr<AgentStream> self, const absl::Status& admission) {
    self_ = std::move(self);
    ReadOnOrEnd(admission);
  }

  void Send(std::vector<wire::AgentCommand> commands) override {
    const absl::MutexLock lock(mutex_);
    if (outcome_) return;
    const bool is_writing = !outgoing_.empty();
    std::ranges::move(commands, std::back_inserter(outgoing_));
    if (!is_writing) WriteNext();
  }

  // Cancelling the call makes the pending read fail, and OnReadDone() then ends the stream.
  void HangUp() override {
    const absl::MutexLock lock(mutex_);
    if (!outcome_) context_.TryCancel();
  }

 private:
  void OnReadDone(bool ok) override {
    mutex_.lock();
    wire::AgentMessage message = std::exchange(incoming_, {});
    mutex_.unlock();
    if (!ok) {
      if (agent_) shell_.Detach(*agent_, *this);
      ReadOnOrEnd(absl::UnavailableError("the stream has closed"));
    } else if (agent_) {
      Unbatch(message,
              [&](wire::AgentMessage& part) { shell_.Receive(*agent_, *this, std::move(part)); });
      ReadOnOrEnd(absl::OkStatus());
    } else {
      ReadOnOrEnd(Admit(message.offer()));
    }
  }

  void OnWriteDone(bool /*ok*/) override {
    const absl::MutexLock lock(mutex_);
    outgoing_.pop_front();
    if (outcome_) {
      Finish(*outcome_);
    } else {
      WriteNext();
    }
  }

  void WriteNext() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    BatchFront(outgoing_);
    if (!outgoing_.empty()) StartWrite(&outgoing_.front());
  }

  void OnDone() override { self_.reset(); }

  absl::Status Admit(const wire::NodeOffer& offer) {
    if (offer.protocol() != kProtocolVersion) {
      return Invalid("the agent is ", DescribeBuild(offer.version(), offer.protocol()),
                     ", and the controller is ", DescribeBuild(),
                     "; install the same version of rankherd on both");
    }
    RH_TRY(shell_.Attach(offer, self_));
    agent_ = {offer.name(), offer.incarnation()};
    return absl::OkStatus();
  }

  void ReadOnOrEnd(const absl::Status& status) {
    // OnDone() may release `self_` before the mutex is unlocked, so this keeps the object alive.
    const std::shared_ptr<AgentStream> keep = self_;
    const absl::MutexLock lock(mutex_);
    if (status.ok()) {
      StartRead(&incoming_);
      return;
    }
    outcome_ = ToGrpc(status);
    // If a write is in progress, OnWriteDone() finishes the stream instead.
    if (outgoing_.empty()) Finish(*outcome_);
  }

  grpc::CallbackServerContext& context_;
  ControllerShell& shell_;
  // This reference keeps the object alive until gRPC calls OnDone(). The shell may hold another.
  std::shared_ptr<AgentStream> self_;

  // Only OnReadDone() uses this, and gRPC runs one such call at a time, so it needs no lock.
  std::optional<AgentId> agent_;

  absl::Mutex mutex_;
  wire::AgentMessage incoming_ ABSL_GUARDED_BY(mutex_);
  // The commands to send. The one at the front is being written.
  std::deque<wire::AgentCommand> outgoing_ ABSL_GUARDED_BY(mutex_);
  std::optional<grpc::Status> outcome_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

AgentReactor* ServeAgent(grpc::CallbackServerContext& context, ControllerShell& shell,
                         const absl::Status& admission) {
  const auto stream = std::make_shared<AgentStream>(context, shell);
  stream->Begin(stream, admission);
  return stream.get();
}

}  // namespace rankherd
