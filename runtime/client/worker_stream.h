// WorkerStream is the gRPC stream over which a driver sends all of its calls to one worker.
#pragma once

#include <memory>
#include <string>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "common/rpc/outbox.h"
#include "common/rpc/rpc.h"
#include "runtime/client/reply_set.h"

namespace rankherd {

// This class is thread-safe. If the stream breaks, every pending and later call fails with
// UNAVAILABLE.
class WorkerStream {
 public:
  // Connects to the worker at `address`. `worker` is the worker's name in error messages.
  WorkerStream(std::string worker, const std::string& address, const std::optional<TlsTrust>& trust,
               std::string_view token);
  ~WorkerStream();

  // Queues the call, and returns its id. The reply will become entry `index` of `replies`.
  int64_t Send(Envelope call, std::shared_ptr<ReplySet> replies, size_t index);
  // Tells the worker that the call with this id has been cancelled.
  void Cancel(int64_t id);

 private:
  struct OpenCall {
    std::shared_ptr<ReplySet> replies;
    size_t index = 0;
  };

  void Run();
  void HandleReply(const Envelope& reply);

  const std::string worker_;
  const std::string address_;
  const std::unique_ptr<wire::Worker::Stub> stub_;
  grpc::ClientContext context_;
  Outbox outbox_;
  // This keeps the calls in the order of their ids on their way into the outbox.
  absl::Mutex sending_ ABSL_ACQUIRED_BEFORE(mutex_);

  absl::Mutex mutex_;
  int64_t next_id_ ABSL_GUARDED_BY(mutex_) = 1;
  absl::flat_hash_map<int64_t, OpenCall> open_calls_ ABSL_GUARDED_BY(mutex_);
  absl::Status broken_ ABSL_GUARDED_BY(mutex_);

  std::jthread thread_;
};

}  // namespace rankherd
