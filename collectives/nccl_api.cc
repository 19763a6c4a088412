#include "collectives/nccl_api.h"

#include "common/exception.h"
#include "common/status.h"

namespace rankherd {
namespace {

constexpr int kNcclSystemError = 2;
constexpr int kNcclRemoteError = 6;

v1::Error DeviceError(at::Device device, std::string_view call, int code, std::string_view text) {
  v1::Error error = MakeError(
      v1::Error::DEVICE_ERROR, absl::StrCat(call, " failed on ", device.str(), ": ", text),
      "Check the node with nvidia-smi; NCCL_DEBUG=INFO under `env` logs NCCL's view.");
  AddEvidence(error, "call", call);
  AddEvidence(error, "code", code);
  AddEvidence(error, "device", device.str());
  return error;
}

}  // namespace

absl::Status DeviceFailure(at::Device device, std::string_view call, int code,
                           std::string_view text) {
  return ToStatus(DeviceError(device, call, code, text));
}

absl::Status NcclFailure(at::Device device, std::string_view call, int code,
                         std::string_view text) {
  v1::Error error = DeviceError(device, call, code, text);
  if (code != kNcclSystemError && code != kNcclRemoteError) return ToStatus(error);
  // A peer's death looks like either. The first may also be this rank's own, such as a full
  // /dev/shm.
  if (code == kNcclRemoteError) error.set_kind(v1::Error::NETWORK_FAULT);
  return ToStatus(error, absl::StatusCode::kUnavailable);
}

}  // namespace rankherd

#if RANKHERD_WITH_CUDA

#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>
#include <nccl.h>

namespace rankherd {
namespace {

static_assert(ncclSystemError == kNcclSystemError && ncclRemoteError == kNcclRemoteError);

absl::Status CudaStatus(at::Device device, std::string_view call, cudaError_t code) {
  if (code == cudaSuccess) return absl::OkStatus();
  return DeviceFailure(device, call, code, cudaGetErrorString(code));
}

ncclDataType_t NcclType(at::ScalarType type) {
  return type == at::kFloat      ? ncclFloat32
         : type == at::kDouble   ? ncclFloat64
         : type == at::kBFloat16 ? ncclBfloat16
         : type == at::kInt      ? ncclInt32
                                 : ncclInt64;
}

ncclRedOp_t NcclOp(Reduction reduction) {
  return reduction == Reduction::kSum ? ncclSum : reduction == Reduction::kMax ? ncclMax : ncclMin;
}

class CudaEvent final : public StreamEvent {
 public:
  static absl::StatusOr<std::unique_ptr<CudaEvent>> RecordOn(c10::cuda::CUDAStream stream) {
    const c10::cuda::CUDAGuard guard(stream.device());
    cudaEvent_t handle = nullptr;
    RH_TRY(CudaStatus(stream.device(), "cudaEventCreate",
                      cudaEventCreateWithFlags(&handle, cudaEventDisableTiming)));
    auto event = std::make_unique<CudaEvent>(stream.device(), handle);
    RH_TRY(CudaStatus(stream.device(), "cudaEventRecord", cudaEventRecord(handle, stream)));
    return event;
  }

  CudaEvent(at::Device device, cudaEvent_t handle) : device_(device), handle_(handle) {}
  ~CudaEvent() override { cudaEventDestroy(handle_); }

  absl::StatusOr<bool> Reached() override {
    const c10::cuda::CUDAGuard guard(device_);  // The watchdog's thread has no device of its own.
    const cudaError_t state = cudaEventQuery(handle_);
    if (state == cudaErrorNotReady) {
      cudaGetLastError();  // Or LibTorch's next check would find it.
      return false;
    }
    RH_TRY(CudaStatus(device_, "cudaEventQuery", state));
    return true;
  }

  cudaEvent_t handle() const { return handle_; }

 private:
  at::Device device_;
  cudaEvent_t handle_;
};

class CudaNcclApi final : public NcclApi {
 public:
  explicit CudaNcclApi(at::Device device)
      : device_(device),
        stream_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device.index())) {}

  absl::StatusOr<std::string> GetUniqueId() override {
    ncclUniqueId id = {};
    RH_TRY(Checked("ncclGetUniqueId", ncclGetUniqueId(&id)));
    return std::string(id.internal, sizeof id.internal);
  }

  absl::Status CommInitRank(int size, const std::string& id, int rank) override {
    const c10::cuda::CUDAGuard guard(device_);
    ncclUniqueId unique = {};
    id.copy(unique.internal, sizeof unique.internal);
    config_.blocking = 0;
    return Checked("ncclCommInitRankConfig",
                   ncclCommInitRankConfig(&comm_, size, unique, rank, &config_));
  }

  absl::StatusOr<bool> Ready() override {
    const c10::cuda::CUDAGuard guard(device_);
    ncclResult_t state = ncclSuccess;
    RH_TRY(Checked("ncclCommGetAsyncError", ncclCommGetAsyncError(comm_, &state)));
    RH_TRY(Checked("an NCCL operation", state));
    return state == ncclSuccess;
  }

  void Abort() override {
    if (comm_ != nullptr) ncclCommAbort(std::exchange(comm_, nullptr));
  }

  absl::StatusOr<std::unique_ptr<StreamEvent>> FollowComputeStream() override {
    RH_ASSIGN(auto event, CudaEvent::RecordOn(c10::cuda::getCurrentCUDAStream(device_.index())));
    RH_TRY(Hold(stream_, *event));
    return event;
  }

  absl::StatusOr<std::unique_ptr<StreamEvent>> RecordEvent() override {
    return CudaEvent::RecordOn(stream_);
  }

  absl::StatusOr<bool> HoldComputeStream(StreamEvent& event) override {
    RH_TRY(Hold(c10::cuda::getCurrentCUDAStream(device_.index()), static_cast<CudaEvent&>(event)));
    return true;
  }

  absl::Status AllReduce(const void* input, void* output, size_t count, at::ScalarType type,
                         Reduction reduction) override {
    return Checked("ncclAllReduce", ncclAllReduce(input, output, count, NcclType(type),
                                                  NcclOp(reduction), comm_, stream_));
  }

  absl::Status ReduceScatter(const void* input, void* output, size_t output_count,
                             at::ScalarType type, Reduction reduction) override {
    return Checked("ncclReduceScatter",
                   ncclReduceScatter(input, output, output_count, NcclType(type), NcclOp(reduction),
                                     comm_, stream_));
  }

  absl::Status AllGather(const void* input, void* output, size_t input_bytes) override {
    return Checked("ncclAllGather",
                   ncclAllGather(input, output, input_bytes, ncclUint8, comm_, stream_));
  }

  absl::Status Broadcast(void* buffer, size_t bytes, int root) override {
    return Checked("ncclBroadcast",
                   ncclBroadcast(buffer, buffer, bytes, ncclUint8, root, comm_, stream_));
  }

  absl::Status Send(const void* buffer, size_t bytes, int peer) override {
    return Checked("ncclSend", ncclSend(buffer, bytes, ncclUint8, peer, comm_, stream_));
  }

  absl::Status Receive(void* buffer, size_t bytes, int peer) override {
    return Checked("ncclRecv", ncclRecv(buffer, bytes, ncclUint8, peer, comm_, stream_));
  }

  absl::Status GroupStart() override { return Checked("ncclGroupStart", ncclGroupStart()); }
  absl::Status GroupEnd() override { return Checked("ncclGroupEnd", ncclGroupEnd()); }

 private:
  absl::Status Hold(c10::cuda::CUDAStream stream, const CudaEvent& until) const {
    return CudaStatus(device_, "cudaStreamWaitEvent",
                      cudaStreamWaitEvent(stream, until.handle(), 0));
  }

  absl::Status Checked(std::string_view call, ncclResult_t code) const {
    if (code == ncclSuccess || code == ncclInProgress) return absl::OkStatus();
    return NcclFailure(device_, call, code,
                       absl::StrCat(ncclGetErrorString(code), " ", ncclGetLastError(nullptr)));
  }

  const at::Device device_;
  const c10::cuda::CUDAStream stream_;
  ncclConfig_t config_ = NCCL_CONFIG_INITIALIZER;
  ncclComm_t comm_ = nullptr;
};

}  // namespace

std::string NcclVersion() {
  int code = 0;
  ncclGetVersion(&code);
  return absl::StrCat(code / 10000, ".", code / 100 % 100, ".", code % 100);
}

std::unique_ptr<NcclApi> NewNcclApi(at::Device device) {
  return std::make_unique<CudaNcclApi>(device);
}

std::unique_ptr<StreamEvent> RecordComputeEvent(at::Device device) {
  return ValueOrThrow(CudaEvent::RecordOn(c10::cuda::getCurrentCUDAStream(device.index())));
}

}  // namespace rankherd

#else

namespace rankherd {
namespace {

[[noreturn]] void ThrowNoCuda() {
  throw StatusError(
      absl::FailedPreconditionError("this is the CPU flavour; set RANKHERD_FLAVOUR=cuda"));
}

}  // namespace

std::string NcclVersion() { return ""; }
std::unique_ptr<NcclApi> NewNcclApi(at::Device /*device*/) { ThrowNoCuda(); }
std::unique_ptr<StreamEvent> RecordComputeEvent(at::Device /*device*/) { ThrowNoCuda(); }

}  // namespace rankherd

#endif
