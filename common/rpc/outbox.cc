#include "common/rpc/outbox.h"

#include <utility>

namespace rankherd {
namespace {

// This is well within HTTP/2's smallest window for flow control.
constexpr size_t kMaxDirectBytes = 16 << 10;

}  // namespace

void Outbox::Push(Envelope envelope) {
  const absl::MutexLock lock(mutex_);
  if (!is_closed_) queue_.push_back(std::move(envelope));
}

void Outbox::PushAlone(Envelope envelope) {
  const absl::MutexLock lock(mutex_);
  if (is_closed_) return;
  if (write_ == nullptr || is_writing_ || !queue_.empty() ||
      envelope.payload->size() + envelope.header.ByteSizeLong() > kMaxDirectBytes)
    return queue_.push_back(std::move(envelope));
  WriteNow({std::move(envelope)});
}

void Outbox::WriteNow(const std::vector<Envelope>& envelopes) {
  is_writing_ = true;
  const Write& write = *write_;
  mutex_.unlock();
  WriteFrames(envelopes, write);
  mutex_.lock();
  is_writing_ = false;
}

void Outbox::Serve(const Write& write) {
  const absl::MutexLock lock(mutex_);
  write_ = &write;
  while (true) {
    mutex_.Await(absl::Condition(this, &Outbox::HasWork));
    if (queue_.empty()) break;
    WriteNow(std::exchange(queue_, {}));
  }
  write_ = nullptr;
}

void Outbox::Close() {
  const absl::MutexLock lock(mutex_);
  is_closed_ = true;
}

}  // namespace rankherd
