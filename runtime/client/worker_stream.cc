#include "runtime/client/worker_stream.h"

#include <utility>

#include "common/status.h"
#include "runtime/vitals.h"

namespace rankherd {

WorkerStream::WorkerStream(std::string worker, const std::string& address,
                           const std::optional<TlsTrust>& trust, std::string_view token)
    : worker_(std::move(worker)),
      address_(address),
      stub_(wire::Worker::NewStub(OpenChannel(address, trust))) {
  PresentToken(context_, token);
  thread_ = std::jthread(&WorkerStream::Run, this);
}

WorkerStream::~WorkerStream() { context_.TryCancel(); }

int64_t WorkerStream::Send(Envelope call, std::shared_ptr<ReplySet> replies, size_t index) {
  const absl::MutexLock in_order(sending_);
  absl::ReleasableMutexLock lock(mutex_);
  const int64_t id = next_id_++;
  if (!broken_.ok()) {
    replies->Fail(broken_);
    return id;
  }
  call.header.set_id(id);
  open_calls_[id] = {std::move(replies), index};
  Vitals::Get().CountCall();
  // The calls of a broadcast are written in parallel, by the threads of their streams.
  const bool is_alone = id > 1 && open_calls_.size() == 1 && call.header.gang_call() == 0;
  lock.Release();
  is_alone ? outbox_.PushAlone(std::move(call)) : outbox_.Push(std::move(call));
  return id;
}

void WorkerStream::Cancel(int64_t id) {
  Envelope notice;
  notice.header.set_id(id);
  notice.header.set_cancel(true);
  notice.payload = std::make_shared<std::string>();
  outbox_.Push(std::move(notice));
}

void WorkerStream::Run() {
  const auto stream = stub_->Calls(&context_);
  std::jthread writer(
      [&] { outbox_.Serve([&](const wire::Frame& frame) { stream->Write(frame); }); });
  FrameReader reader;
  for (wire::Frame frame; stream->Read(&frame);) {
    for (const Envelope& reply : reader.Read(frame)) HandleReply(reply);
  }
  outbox_.Close();
  writer.join();

  const v1::Error error =
      MakeError(v1::Error::NETWORK_FAULT,
                absl::StrCat("the driver has no connection to ", worker_, " at ", address_, ": ",
                             stream->Finish().error_message()),
                "Check that the driver's node can reach that address; `agent --address` sets it.");
  const absl::MutexLock lock(mutex_);
  broken_ = ToStatus(error, absl::StatusCode::kUnavailable);
  for (const auto& [id, call] : std::exchange(open_calls_, {})) call.replies->Fail(broken_);
}

void WorkerStream::HandleReply(const Envelope& reply) {
  const absl::MutexLock lock(mutex_);
  const auto entry = open_calls_.find(reply.header.id());
  if (entry == open_calls_.end()) return;
  const OpenCall call = entry->second;
  if (reply.header.early()) {
    call.replies->DeliverEarly(call.index, reply.payload);
    return;
  }
  open_calls_.erase(entry);
  if (const absl::Status status = FromOutcome(reply.header.outcome()); status.ok()) {
    call.replies->Deliver(call.index, reply.payload);
  } else {
    call.replies->Fail(status);
  }
  Vitals::Get().CountReply();
}

}  // namespace rankherd
