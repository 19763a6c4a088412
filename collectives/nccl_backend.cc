#include "collectives/nccl_backend.h"

#include <future>

#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "collectives/nccl_api.h"
#include "collectives/nccl_graph_link.h"
#include "collectives/nccl_headroom.h"
#include "common/detached.h"
#include "common/status.h"
#include "rankherd/progress.h"
#include "runtime/exception.h"

namespace rankherd {
namespace {

// Closing may wait for peers that keep their end open, so it has this timeout. Data that was sent
// has left long before the timeout ends.
constexpr absl::Duration kCloseTimeout = absl::Seconds(5);

absl::Status EnqueueAllToAll(NcclApi& api, const Collective& collective) {
  // ncclAlltoAll needs equal counts, so this uses sends and receives. Inside one NCCL group, they
  // cannot deadlock in any order.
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
    case Operation::kGraph:
      break;
  }
  return absl::InternalError("unknown operation");
}

class NcclBackend final : public Backend {
 public:
  NcclBackend(at::Device device, bool for_graphs)
      : headroom_(device),
        stream_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device.index())),
        api_(std::make_unique<NcclApi>(stream_)),
        graph_link_(for_graphs ? std::make_shared<NcclGraphLink>(stream_) : nullptr) {}

  ~NcclBackend() override { NcclBackend::Abort(); }

  absl::Status Connect(Rendezvous& group) {
    RH_ASSIGN(const std::string id, ShareUniqueId(group));
    RH_TRY(WithApi([&](NcclApi& api) {
      return api.CommInitRank(group.size(), id, group.rank(), /*blocking=*/false);
    }));
    RH_TRY(AwaitReady());
    if (graph_link_ == nullptr) return absl::OkStatus();
    RH_ASSIGN(const std::string other_id, ShareUniqueId(group));
    std::future<absl::Status> connected =
        graph_link_->Connect(group.size(), other_id, group.rank());
    RH_TRY(Poll(
        [&] { return connected.wait_for(std::chrono::seconds(0)) == std::future_status::ready; },
        Awaited::kPeers));
    return connected.get();
  }

  absl::Status Capture(const Collective& collective) override {
    if (graph_link_ == nullptr) return Backend::Capture(collective);
    graph_headroom_.Prepare(collective);
    return graph_link_->Capture([&](NcclApi& api) { return Enqueue(api, collective); });
  }

  absl::StatusOr<std::unique_ptr<Transfer>> Start(const Collective& collective) override {
    if (collective.operation == Operation::kGraph) {
      RH_TRY(aborted() ? CommunicatorAborted() : Catch(collective.launch));
      RH_ASSIGN(auto event, CudaEvent::RecordOn(c10::cuda::getCurrentCUDAStream()));
      return std::make_unique<NcclTransfer>(*this, collective, std::move(event));
    }
    // Prepare() may block, so it must run without the lock that an abort needs.
    headroom_.Prepare(collective);
    RH_TRY(WithApi([&](NcclApi& api) { return Enqueue(api, collective); }));
    // Until NCCL is ready, its kernel may not be on the stream yet, and an event recorded now could
    // fire before the kernel has run.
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

  // After a collective completes on this rank, NCCL's proxy thread may still hold data that a peer
  // is waiting for. An abort would drop that data, so this finalizes the communicator.
  void Close() override {
    const DeclaredWait wait(2 * kCloseTimeout, "closing an NCCL communicator");
    const absl::Time deadline = absl::Now() + kCloseTimeout;
    if (graph_link_ != nullptr)
      graph_link_->Destroy().wait_for(absl::ToChronoSeconds(kCloseTimeout / 2));
    if (!WithApi([](NcclApi& api) { return api.Finalize(); }).ok() || !AwaitReady(deadline).ok())
      return Abort();
    // ncclCommDestroy has no timeout and cannot be aborted, so it runs on a detached thread, which
    // is abandoned at the deadline.
    const std::future<void> destroyed = RunDetached([api = TakeApi()] {
      if (api != nullptr) api->Destroy();
    });
    destroyed.wait_until(absl::ToChronoTime(deadline));
  }

  void Abort() override {
    Backend::Abort();
    // This comes first, because the other abort waits for the device, and so for a stuck graph.
    if (graph_link_ != nullptr) graph_link_->Abort();
    if (const std::unique_ptr<NcclApi> api = TakeApi()) api->Abort();
  }

 private:
  class NcclTransfer final : public Transfer {
   public:
    NcclTransfer(NcclBackend& backend, Collective collective, std::unique_ptr<CudaEvent> event)
        : backend_(backend), collective_(std::move(collective)), event_(std::move(event)) {}

    // The tensors are about to be freed, so an unfinished kernel that may use them has to be
    // aborted.
    ~NcclTransfer() override {
      if (!complete_) backend_.Abort();
    }

    absl::StatusOr<bool> Test() override ABSL_NO_THREAD_SAFETY_ANALYSIS {
      // Querying the event can block behind a stuck kernel, so it is done without the lock that an
      // abort needs. It must precede the error check, because a kernel also ends when its
      // communicator fails.
      const absl::StatusOr<bool> reached = event_->Reached();
      // The main thread may hold the lock in a launch that is waiting for room in CUDA's queue.
      if (!backend_.mutex_.try_lock()) return false;
      const absl::Cleanup unlock = [this]()
                                       ABSL_NO_THREAD_SAFETY_ANALYSIS { backend_.mutex_.unlock(); };
      if (backend_.api_ == nullptr) return CommunicatorAborted();
      RH_ASSIGN(complete_, reached);
      RH_TRY(backend_.api_->Ready());
      if (backend_.graph_link_ != nullptr) RH_TRY(backend_.graph_link_->Failure());
      return complete_;
    }

    absl::Status HoldComputeStream() override {
      RH_TRY(event_->Hold(c10::cuda::getCurrentCUDAStream(device_.index())));
      // Any kernel that reuses the tensors' memory now runs after the collective, so they can be
      // released. If they were held until completion, they would pile up as the host runs ahead.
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

  // A unique id opens a single-use listener in the process that creates it, so rank 0 creates a new
  // id for each communicator.
  absl::StatusOr<std::string> ShareUniqueId(Rendezvous& group) {
    std::string id;
    if (group.rank() == 0) {
      RH_ASSIGN(id, WithApi([](NcclApi& api) { return api.GetUniqueId(); }));
    }
    RH_ASSIGN(const std::vector<std::string> ids, group.AllGather(id));
    return ids.front();
  }

  // Takes the communicator out, so that the caller can free it without the lock. Freeing it may
  // never return.
  std::unique_ptr<NcclApi> TakeApi() {
    const absl::MutexLock lock(mutex_);
    return std::move(api_);
  }

  // Runs `call` under the lock, because no other thread may be inside NCCL during an abort. Keep
  // CUDA calls outside this lock, since any of them can block behind a stuck kernel.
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

  NcclHeadroom headroom_;
  NcclHeadroom graph_headroom_ = headroom_;
  const c10::cuda::CUDAStream stream_;
  absl::Mutex mutex_;
  std::unique_ptr<NcclApi> api_ ABSL_GUARDED_BY(mutex_);
  // This is null unless the group was connected for CUDA graphs.
  const std::shared_ptr<NcclGraphLink> graph_link_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> ConnectNccl(Rendezvous& group, at::Device device,
                                                     bool for_graphs) {
  auto backend = std::make_unique<NcclBackend>(device, for_graphs);
  RH_TRY(backend->Connect(group));
  return backend;
}

}  // namespace rankherd
