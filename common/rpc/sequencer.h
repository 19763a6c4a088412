// Makes messages between an agent and the controller take effect once and in order, whatever the
// link loses, delays or repeats.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <vector>

#include "rankherd/wire/control.pb.h"

namespace rankherd {

// One side of the link. It has no timer: a receipt that counts more messages than have arrived is
// what reveals a loss, so nothing is sent twice over a link that is merely slow.
template <class Outgoing>
class Sequencer {
 public:
  Sequencer() = default;
  // Goes on from a side that was stored.
  Sequencer(int64_t sent, int64_t received, std::deque<Outgoing> unconfirmed)
      : sent_(sent), unconfirmed_(std::move(unconfirmed)), received_(received) {}

  // Numbers the message, and keeps it until the other side has it.
  const Outgoing& Send(Outgoing message) {
    message.set_number(++sent_);
    return unconfirmed_.emplace_back(std::move(message));
  }

  // Whether to act on an incoming message with this number.
  bool Accept(int64_t number) {
    if (number == 0) return true;
    if (number != received_ + 1) return false;
    ++received_;
    return true;
  }

  // Takes the other side's receipt, and returns what has to be sent again.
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

  // Whether each side can still repeat all that the other lacks. Not so if one has gone back to an
  // older state.
  bool Continues(const wire::Receipt& other) const {
    return other.received() >= Receipt().confirmed() && other.received() <= sent_ &&
           received_ >= other.confirmed() && received_ <= other.sent();
  }

  // What a new connection begins with.
  const std::deque<Outgoing>& unconfirmed() const { return unconfirmed_; }

 private:
  int64_t sent_ = 0;
  std::deque<Outgoing> unconfirmed_;
  int64_t received_ = 0;
  // How many the other side says that it has sent.
  int64_t announced_ = 0;
};

}  // namespace rankherd
