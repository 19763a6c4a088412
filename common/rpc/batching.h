// These functions let an agent and the controller send a burst of messages as one gRPC message. A
// large job's ranks make tens of thousands of small requests at its start, and gRPC's cost for each
// message is far above that of handling it. `Message` is wire::AgentMessage or wire::AgentCommand.
#pragma once

#include <cstddef>
#include <deque>
#include <utility>

namespace rankherd {

inline constexpr size_t kMaxBatchBytes = 64 << 10;

// Replaces the first messages of `queue` with one batch that holds them. Only numbered messages are
// batched, so a peer of another protocol can still read the first message of a connection.
template <class Message>
void BatchFront(std::deque<Message>& queue) {
  size_t count = 0;
  for (size_t bytes = 0; count < queue.size() && queue[count].number() != 0; ++count) {
    bytes += queue[count].ByteSizeLong();
    if (bytes > kMaxBatchBytes) break;
  }
  if (count < 2) return;
  Message batch;
  for (; count > 0; --count, queue.pop_front()) *batch.add_batch() = std::move(queue.front());
  queue.push_front(std::move(batch));
}

// Calls `handle` with each message in a batch, or with `message` itself if it is not a batch.
template <class Message, class Handle>
void Unbatch(Message& message, Handle handle) {
  if (message.batch().empty()) {
    handle(message);
    return;
  }
  for (Message& part : *message.mutable_batch()) handle(part);
}

}  // namespace rankherd
