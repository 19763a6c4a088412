// Sequencer gives exactly-once, in-order delivery between an agent and the controller, even if the
// link loses, delays or repeats messages. It uses sequence numbers and cumulative acknowledgements.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <vector>

#include "rankherd/wire/control.pb.h"

namespace rankherd {

// Each side of the link has one Sequencer. There is no retransmission timer. A side detects a loss
// when the peer's receipt counts more sent messages than have arrived, so nothing is sent twice
// over a link that is merely slow.
template <class Outgoing>
class Sequencer {
 public:
  Sequencer() = default;
  // Restores a sequencer from stored state.
  Sequencer(int64_t sent, int64_t received, std::deque<Outgoing> unconfirmed)
      : sent_(sent), unconfirmed_(std::move(unconfirmed)), received_(received) {}

  // Gives the message the next sequence number, and keeps it until the peer has acknowledged it.
  const Outgoing& Send(Outgoing message) {
    message.set_number(++sent_);
    return unconfirmed_.emplace_back(std::move(message));
  }

  // Returns whether to act on an incoming message: it must be the next in sequence, or have number
  // 0, which marks a message that is not sequenced.
  bool Accept(int64_t number) {
    if (number == 0) return true;
    if (number != received_ + 1) return false;
    ++received_;
    return true;
  }

  // Processes the peer's receipt, and returns the messages that must be retransmitted.
  std::vector<Outgoing> Confirm(const wire::Receipt& receipt) {
    while (!unconfirmed_.empty() && unconfirmed_.front().number() <= receipt.received()) {
      unconfirmed_.pop_front();
    }
    announced_ = std::max(announced_, receipt.sent());
    if (!receipt.missing()) return {};
    return {unconfirmed_.begin(), unconfirmed_.end()};
  }

  wire::Receipt Receipt() const {
    wire::Receipt receipt;
    receipt.set_sent(sent_);
    receipt.set_received(received_);
    receipt.set_missing(received_ < announced_);
    receipt.set_unconfirmed(!unconfirmed_.empty());
    receipt.set_confirmed(sent_ - std::ssize(unconfirmed_));
    return receipt;
  }

  // Returns whether each side can still retransmit every message that the other lacks. It returns
  // false if one side has been rolled back to an older state.
  bool Continues(const wire::Receipt& other) const {
    return other.received() >= Receipt().confirmed() && other.received() <= sent_ &&
           received_ >= other.confirmed() && received_ <= other.sent();
  }

  // Returns the unacknowledged messages, which must be sent first on a new connection.
  const std::deque<Outgoing>& unconfirmed() const { return unconfirmed_; }

 private:
  int64_t sent_ = 0;
  std::deque<Outgoing> unconfirmed_;
  int64_t received_ = 0;
  // The number of messages that the peer says it has sent.
  int64_t announced_ = 0;
};

}  // namespace rankherd
