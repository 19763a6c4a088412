// Uplink carries an agent's messages to the controller in order, and resends unacknowledged
// messages after a reconnection.
#pragma once

#include <memory>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "common/mailbox.h"
#include "common/rpc/sequencer.h"

namespace rankherd {

// This class is thread-safe, and its methods never wait for the network.
class Uplink {
 public:
  using Outbox = Mailbox<wire::AgentMessage>;

  // Returns the queue of messages to write to a new connection. The queue starts with `offer`,
  // followed by every unacknowledged message. The caller closes it when the connection ends.
  std::shared_ptr<Outbox> Connect(wire::NodeOffer offer) {
    const absl::MutexLock lock(mutex_);
    outbox_ = std::make_shared<Outbox>();
    *offer.mutable_receipt() = sequencer_.Receipt();
    wire::AgentMessage first;
    *first.mutable_offer() = std::move(offer);
    outbox_->Push(std::move(first));
    for (const wire::AgentMessage& again : sequencer_.unconfirmed()) outbox_->Push(again);
    return outbox_;
  }

  // Sends a message reliably. It is resent until acknowledged, and takes effect exactly once.
  void Send(wire::AgentMessage message) {
    const absl::MutexLock lock(mutex_);
    outbox_->Push(sequencer_.Send(std::move(message)));
  }

  // Sends a message at most once, so it may be lost. If the message is a heartbeat, the current
  // acknowledgement (its receipt) is attached to it.
  void SendOnce(wire::AgentMessage message) {
    const absl::MutexLock lock(mutex_);
    if (message.has_heartbeat())
      *message.mutable_heartbeat()->mutable_receipt() = sequencer_.Receipt();
    outbox_->Push(std::move(message));
  }

  // Returns whether the caller should execute `command`. Returns false for a duplicate or
  // out-of-order command, and for an acknowledgement, which is handled here.
  bool Accept(const wire::AgentCommand& command) {
    const absl::MutexLock lock(mutex_);
    if (!command.has_receipt()) return sequencer_.Accept(command.number());
    for (wire::AgentMessage& again : sequencer_.Confirm(command.receipt()))
      outbox_->Push(std::move(again));
    return false;
  }

 private:
  absl::Mutex mutex_;
  Sequencer<wire::AgentMessage> sequencer_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Outbox> outbox_ ABSL_GUARDED_BY(mutex_) = std::make_shared<Outbox>();
};

}  // namespace rankherd
