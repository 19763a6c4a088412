#include "collectives/nccl_backend.h"

#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/mutex.h"
#include "common/status.h"

namespace rankherd {
namespace {

absl::Status EnqueueAllToAll(NcclApi& api, const Collective& collective) {
  // ncclAlltoAll wants equal counts. Grouped, these cannot deadlock whatever their order.
  RH_TRY(api.GroupStart());
  absl::Status status;
  const auto* source = static_cast<const char*>(collective.input.data_ptr());
  auto* target = static_cast<char*>(collective.output.data_ptr());
  for (int peer = 0; peer < std::ssize(collective.send_bytes); ++peer) {
    const int64_t sent = collective.send_bytes[peer];
    const int64_t received = collective.receive_bytes[peer];
    if (sent > 0) status.Update(api.Send(source, sent, peer));
    if (received > 0) status.Update(api.Receive(target, received, peer));
    source += sent;
    target += received;
  }
  status.Update(api.GroupEnd());
  return status;
}

absl::Status Enqueue(NcclApi& api, const Collective& collective) {
  const at::Tensor& input = collective.input;
  const at::Tensor& output = collective.output;
  switch (collective.operation) {
    case Operation::kBarrier:
    case Operation::kAllReduce:
      return api.AllReduce(input.data_ptr(), output.data_ptr(), input.numel(), input.scalar_type(),
                           collective.reduction);
    case Operation::kAllGather:
      return api.AllGather(input.data_ptr(), output.data_ptr(), input.nbytes());
    case Operation::kReduceScatter:
      return api.ReduceScatter(input.data_ptr(), output.data_ptr(), output.numel(),
                               input.scalar_type(), collective.reduction);
    case Operation::kAllToAll:
      return EnqueueAllToAll(api, collective);
    case Operation::kBroadcast:
      return api.Broadcast(output.data_ptr(), output.nbytes(), collective.peer);
    case Operation::kSend:
      return api.Send(input.data_ptr(), input.nbytes(), collective.peer);
    case Operation::kReceive:
      return api.Receive(output.data_ptr(), output.nbytes(), collective.peer);
  }
  return absl::InternalError("unknown operation");
}

class NcclBackend final : public Backend {
 public:
  explicit NcclBackend(std::unique_ptr<NcclApi> api) : api_(std::move(api)) {}

  // Unlike ncclCommDestroy, an abort never waits for a peer.
  ~NcclBackend() override { NcclBackend::Abort(); }

  absl::Status Connect(Rendezvous& group) {
    // The id opens a single-use listener in the process that makes it, so rank 0 makes one each
    // time.
    std::string id;
    if (group.rank() == 0) {
      RH_ASSIGN(id, WithApi([](NcclApi& api) { return api.GetUniqueId(); }));
    }
    RH_ASSIGN(const std::vector<std::string> ids, group.AllGather(id));
    RH_TRY(WithApi(
        [&](NcclApi& api) { return api.CommInitRank(group.size(), ids.front(), group.rank()); }));
    return AwaitReady();
  }

  absl::StatusOr<std::unique_ptr<Transfer>> Start(const Collective& collective) override {
    RH_TRY(WithApi([&](NcclApi& api) { return Enqueue(api, collective); }));
    // Until then the kernel may not be on the stream, and an event would pass it by.
    RH_TRY(AwaitReady());
    RH_ASSIGN(auto event, WithApi([](NcclApi& api) { return api.RecordEvent(); }));
    return std::make_unique<NcclTransfer>(*this, collective, std::move(event));
  }

  bool on_stream() const override { return true; }

  absl::StatusOr<std::unique_ptr<StreamEvent>> FollowComputeStream() override {
    return WithApi([](NcclApi& api) { return api.FollowComputeStream(); });
  }

  void Abort() override {
    Backend::Abort();
    absl::ReleasableMutexLock lock(mutex_);
    const std::unique_ptr<NcclApi> api = std::move(api_);
    lock.Release();  // The abort itself may never return.
    if (api != nullptr) api->Abort();
  }

 private:
  class NcclTransfer final : public Transfer {
   public:
    NcclTransfer(NcclBackend& backend, Collective collective, std::unique_ptr<StreamEvent> event)
        : backend_(backend), collective_(std::move(collective)), event_(std::move(event)) {}

    // Its tensors are about to be freed, so a kernel that may still use them has to be stopped.
    ~NcclTransfer() override {
      if (!complete_) backend_.Abort();
    }

    absl::StatusOr<bool> Test() override ABSL_NO_THREAD_SAFETY_ANALYSIS {
      // The main thread may be inside a launch that waits for room in CUDA's queue.
      if (!backend_.mutex_.try_lock()) return false;
      const absl::Cleanup unlock = [this]()
                                       ABSL_NO_THREAD_SAFETY_ANALYSIS { backend_.mutex_.unlock(); };
      if (backend_.api_ == nullptr) return CommunicatorAborted();
      RH_ASSIGN(complete_, event_->Reached());
      // Asked second, since a kernel also ends when its communicator has failed.
      RH_TRY(backend_.api_->Ready());
      return complete_;
    }

    absl::StatusOr<bool> HoldComputeStream() override {
      RH_ASSIGN(const bool held,
                backend_.WithApi([&](NcclApi& api) { return api.HoldComputeStream(*event_); }));
      // Whatever reuses their memory now comes after it. Held to the end, they would pile up as the
      // host runs ahead.
      if (held && collective_.input.is_cuda()) collective_ = {};
      return held;
    }

   private:
    NcclBackend& backend_;
    Collective collective_;
    const std::unique_ptr<StreamEvent> event_;
    bool complete_ = false;
  };

  // No other thread may be inside NCCL during an abort.
  template <class Call>
  std::invoke_result_t<Call, NcclApi&> WithApi(Call call) {
    const absl::MutexLock lock(mutex_);
    if (api_ == nullptr) return CommunicatorAborted();
    return call(*api_);
  }

  absl::Status AwaitReady() {
    return Poll([this] { return WithApi([](NcclApi& api) { return api.Ready(); }); });
  }

  absl::Mutex mutex_;
  std::unique_ptr<NcclApi> api_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> ConnectNccl(Rendezvous& group,
                                                     std::unique_ptr<NcclApi> api) {
  auto backend = std::make_unique<NcclBackend>(std::move(api));
  RH_TRY(backend->Connect(group));
  return backend;
}

}  // namespace rankherd
