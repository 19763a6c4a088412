// All that an agent says to its controller, in one order.
#pragma once

#include <utility>

#include "absl/synchronization/mutex.h"
#include "common/mailbox.h"
#include "common/sequencer.h"

namespace rankherd {

// Thread-safe, and never blocks.
class Uplink {
 public:
  // It will take effect exactly once.
  void Send(wire::AgentMessage message) {
    const absl::MutexLock lock(mutex_);
    outbox_.Push(sequencer_.Send(std::move(message)));
  }

  // For what may be lost. A heartbeat gets its receipt here.
  void SendOnce(wire::AgentMessage message) {
    const absl::MutexLock lock(mutex_);
    if (message.has_heartbeat())
      *message.mutable_heartbeat()->mutable_receipt() = sequencer_.Receipt();
    outbox_.Push(std::move(message));
  }

  // Whether the command is one to carry out.
  bool Accept(const wire::AgentCommand& command) {
    const absl::MutexLock lock(mutex_);
    if (!command.has_receipt()) return sequencer_.Accept(command.number());
    for (wire::AgentMessage& again : sequencer_.Confirm(command.receipt()))
      outbox_.Push(std::move(again));
    return false;
  }

  Mailbox<wire::AgentMessage>& outbox() { return outbox_; }

 private:
  absl::Mutex mutex_;
  Sequencer<wire::AgentMessage> sequencer_ ABSL_GUARDED_BY(mutex_);
  Mailbox<wire::AgentMessage> outbox_;
};

}  // namespace rankherd
