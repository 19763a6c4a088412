#include "collectives/nccl_backend.h"

#include <future>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "collectives/nccl_api.h"
#include "collectives/nccl_room.h"
#include "common/status.h"
#include "rankherd/progress.h"

namespace rankherd {
namespace {

// Closing may wait for peers that keep their end open. What was sent has left long before this.
constexpr absl::Duration kClosePatience = absl::Seconds(5);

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
  explicit NcclBackend(at::Device device)
      : room_(device),
        stream_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device.index())),
        api_(std::make_unique<NcclApi>(stream_)) {}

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
    room_.Prepare(collective);  // It may block, so it must not hold the lock that an abort needs.
    RH_TRY(WithApi([&](NcclApi& api) { return Enqueue(api, collective); }));
    // Until then the kernel may not be on the stream, and an event would pass it by.
    RH_TRY(AwaitReady());
    RH_ASSIGN(auto event, CudaEvent::RecordOn(stream_));
    return std::make_unique<NcclTransfer>(*this, collective, std::move(event));
  }

  bool on_stream() const override { return true; }

  absl::StatusOr<std::unique_ptr<StreamEvent>> FollowComputeStream() override {
    RH_ASSIGN(auto event,
              CudaEvent::RecordOn(c10::cuda::getCurrentCUDAStream(stream_.device_index())));
    RH_TRY(event->Hold(stream_));
    return event;
  }

  // A collective that is complete here may have left data with NCCL's proxy thread, which a peer
  // still waits for. An abort would drop it.
  void Close() override {
    const DeclaredWait wait(2 * kClosePatience, "closing an NCCL communicator");
    const absl::Time deadline = absl::Now() + kClosePatience;
    if (!WithApi([](NcclApi& api) { return api.Finalize(); }).ok() || !AwaitReady(deadline).ok())
      return Abort();
    // ncclCommDestroy has no deadline and cannot be aborted, so its thread may be left behind.
    std::packaged_task<void()> destroy([api = TakeApi()] {
      if (api != nullptr) api->Destroy();
    });
    const std::future<void> destroyed = destroy.get_future();
    std::thread(std::move(destroy)).detach();
    destroyed.wait_until(absl::ToChronoTime(deadline));
  }

  void Abort() override {
    Backend::Abort();
    if (const std::unique_ptr<NcclApi> api = TakeApi()) api->Abort();
  }

 private:
  class NcclTransfer final : public Transfer {
   public:
    NcclTransfer(NcclBackend& backend, Collective collective, std::unique_ptr<CudaEvent> event)
        : backend_(backend), collective_(std::move(collective)), event_(std::move(event)) {}

    // Its tensors are about to be freed, so a kernel that may still use them has to be stopped.
    ~NcclTransfer() override {
      if (!complete_) backend_.Abort();
    }

    absl::StatusOr<bool> Test() override ABSL_NO_THREAD_SAFETY_ANALYSIS {
      // The query can block behind a stuck kernel, so it is made without the lock that an abort
      // needs. It also comes first, because a kernel ends too when its communicator has failed.
      const absl::StatusOr<bool> reached = event_->Reached();
      // The main thread may be inside a launch that waits for room in CUDA's queue.
      if (!backend_.mutex_.try_lock()) return false;
      const absl::Cleanup unlock = [this]()
                                       ABSL_NO_THREAD_SAFETY_ANALYSIS { backend_.mutex_.unlock(); };
      if (backend_.api_ == nullptr) return CommunicatorAborted();
      RH_ASSIGN(complete_, reached);
      RH_TRY(backend_.api_->Ready());
      return complete_;
    }

    absl::Status HoldComputeStream() override {
      RH_TRY(event_->Hold(c10::cuda::getCurrentCUDAStream(device_.index())));
      // Whatever reuses their memory now comes after it. Held to the end, they would pile up as the
      // host runs ahead.
      collective_ = {};
      return absl::OkStatus();
    }

   private:
    NcclBackend& backend_;
    Collective collective_;
    const at::Device device_ = collective_.input.device();
    const std::unique_ptr<CudaEvent> event_;
    bool complete_ = false;
  };

  // The caller frees the communicator without the lock, since that may never return.
  std::unique_ptr<NcclApi> TakeApi() {
    const absl::MutexLock lock(mutex_);
    return std::move(api_);
  }

  // No other thread may be inside NCCL during an abort. Calls to CUDA stay outside this lock, since
  // any of them can block behind a stuck kernel.
  template <class Call>
  std::invoke_result_t<Call, NcclApi&> WithApi(Call call) {
    const absl::MutexLock lock(mutex_);
    if (api_ == nullptr) return CommunicatorAborted();
    return call(*api_);
  }

  absl::Status AwaitReady(absl::Time deadline = absl::InfiniteFuture()) {
    return Poll([&]() -> absl::StatusOr<bool> {
      if (absl::Now() > deadline) return absl::DeadlineExceededError("NCCL is still busy");
      return WithApi([](NcclApi& api) { return api.Ready(); });
    });
  }

  NcclRoom room_;
  const c10::cuda::CUDAStream stream_;
  absl::Mutex mutex_;
  std::unique_ptr<NcclApi> api_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> ConnectNccl(Rendezvous& group, at::Device device) {
  auto backend = std::make_unique<NcclBackend>(device);
  RH_TRY(backend->Connect(group));
  return backend;
}

}  // namespace rankherd
