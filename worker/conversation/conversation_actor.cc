#include "worker/conversation/conversation_actor.h"

#include <deque>
#include <optional>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "common/durations.h"
#include "common/status.h"
#include "rankherd/progress.h"
#include "runtime/drill.h"
#include "runtime/python_process.h"
#include "runtime/vitals.h"

namespace rankherd {
namespace {

// A reply takes no further message once it has this many bytes, which only images can reach.
constexpr size_t kFullReplyBytes = 64 << 20;
// The host's event loop sends this twice a second if it has nothing else to say.
constexpr std::string_view kHeartbeat = "{}";

}  // namespace

// A Host is the Python process, with the thread that reads its messages.
class ConversationActor::Host {
 public:
  Host(PythonProcess process, absl::Duration patience)
      : process_(std::move(process)), patience_(patience), reader_(&Host::ReadAll, this) {}
  ~Host() { process_.Disconnect(); }

  bool has_failed() {
    const absl::MutexLock lock(mutex_);
    return !failure_.ok();
  }

  // If the process has ended, the reader reports how.
  void Send(std::string_view message) const { process_.Send(message).IgnoreError(); }

  void ReplyWhenDue(const Responder<wire::HostMessages>& responder) {
    const absl::MutexLock lock(mutex_);
    responder_ = responder;
    Vitals::Get().CountReply();
    ReplyIfDue();
  }

  void ForgetCall() {
    const absl::MutexLock lock(mutex_);
    responder_.reset();
  }

 private:
  void ReadAll() {
    while (true) {
      absl::StatusOr<std::string> message = process_.Receive(patience_);
      if (message.ok() && *message == kHeartbeat) continue;
      const absl::MutexLock lock(mutex_);
      if (message.ok()) {
        unsent_.push_back(*std::move(message));
      } else {
        failure_ = FailureOf(message.status());
      }
      ReplyIfDue();
      if (!failure_.ok()) return;
    }
  }

  absl::Status FailureOf(const absl::Status& cause) const {
    const v1::Error::Kind kind =
        absl::IsDeadlineExceeded(cause) ? v1::Error::WORKER_HUNG : v1::Error::WORKER_CRASHED;
    v1::Error error = MakeError(PythonProcess::KindOf(cause, kind),
                                Prefixed("its conversation host", cause).message());
    AddEvidence(error, "traceback", process_.Traceback());
    return ToStatus(error);
  }

  void ReplyIfDue() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!responder_ || (unsent_.empty() && failure_.ok())) return;
    wire::HostMessages reply;
    for (size_t bytes = 0; bytes < kFullReplyBytes && !unsent_.empty(); unsent_.pop_front()) {
      bytes += unsent_.front().size();
      reply.add_json(std::move(unsent_.front()));
    }
    Vitals::Get().CountCall();
    if (failure_.ok()) {
      responder_->Send(reply);
    } else {
      responder_->Send(failure_);
    }
    responder_.reset();
  }

  PythonProcess process_;
  const absl::Duration patience_;
  absl::Mutex mutex_;
  std::deque<std::string> unsent_ ABSL_GUARDED_BY(mutex_);
  std::optional<Responder<wire::HostMessages>> responder_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  std::jthread reader_;
};

absl::StatusOr<std::unique_ptr<ConversationActor>> ConversationActor::Create(
    ActorContext& context, const wire::ConversationConfig& config) {
  auto actor = std::make_unique<ConversationActor>();
  if (const std::any inherited = context.inheritance(); inherited.has_value())
    actor->host_ = std::any_cast<std::shared_ptr<Host>>(inherited);
  if (actor->host_ != nullptr && !actor->host_->has_failed()) return actor;
  RH_ASSIGN(PythonProcess process, PythonProcess::StartConversationHost(config.copies()));
  actor->host_ = std::make_shared<Host>(std::move(process), DurationOf(config.patience()));
  return actor;
}

absl::StatusOr<wire::Nothing> ConversationActor::Send(const wire::HostMessages& messages) {
  RunDrills(messages.drills(), /*rank=*/0);
  for (const std::string& message : messages.json()) {
    host_->Send(message);
    ReportProgress();
  }
  return wire::Nothing();
}

void ConversationActor::Receive(const wire::Nothing& /*nothing*/,
                                const Responder<wire::HostMessages>& responder) {
  host_->ReplyWhenDue(responder);
}

std::any ConversationActor::Bequeath() {
  host_->ForgetCall();
  return host_;
}

}  // namespace rankherd
