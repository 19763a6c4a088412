// All that an agent says to its controller, in one order, over one connection after another.
#pragma once

#include <memory>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "common/mailbox.h"
#include "common/rpc/sequencer.h"

namespace rankherd {

// Thread-safe, and never blocks.
class Uplink {
 public:
  using Outbox = Mailbox<wire::AgentMessage>;

  // What is to be written to a new connection: the offer, and then all that the controller may have
  // missed. Close it when the connection ends.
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

  // It will take effect exactly once.
  void Send(wire::AgentMessage message) {
    const absl::MutexLock lock(mutex_);
    outbox_->Push(sequencer_.Send(std::move(message)));
  }

  // For what may be lost. A heartbeat gets its receipt here.
  void SendOnce(wire::AgentMessage message) {
    const absl::MutexLock lock(mutex_);
    if (message.has_heartbeat())
      *message.mutable_heartbeat()->mutable_receipt() = sequencer_.Receipt();
    outbox_->Push(std::move(message));
  }

  // Whether the command is one to carry out.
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
