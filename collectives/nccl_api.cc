#include "collectives/nccl_api.h"

#include <c10/cuda/CUDAGuard.h>

#include <tuple>

#include "collectives/device.h"
#include "common/status.h"
#include "runtime/exception.h"

namespace rankherd {
namespace {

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

}  // namespace

absl::StatusOr<std::string> NcclApi::GetUniqueId() {
  ncclUniqueId id = {};
  RH_TRY(Checked("ncclGetUniqueId", ncclGetUniqueId(&id)));
  return std::string(id.internal, sizeof id.internal);
}

absl::Status NcclApi::CommInitRank(int size, const std::string& id, int rank, bool blocking) {
  const c10::cuda::CUDAGuard guard(device_);
  ncclUniqueId unique = {};
  id.copy(unique.internal, sizeof unique.internal);
  config_.blocking = blocking ? 1 : 0;
  return Checked("ncclCommInitRankConfig",
                 ncclCommInitRankConfig(&comm_, size, unique, rank, &config_));
}

absl::StatusOr<bool> NcclApi::Ready() {
  const c10::cuda::CUDAGuard guard(device_);
  ncclResult_t state = ncclSuccess;
  RH_TRY(Checked("ncclCommGetAsyncError", ncclCommGetAsyncError(comm_, &state)));
  RH_TRY(Checked("ncclCommGetAsyncError", state));
  return state == ncclSuccess;
}

absl::Status NcclApi::Finalize() {
  const c10::cuda::CUDAGuard guard(device_);
  return Checked("ncclCommFinalize", ncclCommFinalize(comm_));
}

void NcclApi::Destroy() { Free(&ncclCommDestroy); }
void NcclApi::Abort() { Free(&ncclCommAbort); }

void NcclApi::Free(ncclResult_t (*call)(ncclComm_t)) {
  if (comm_ == nullptr) return;
  // NCCL ends by setting the calling thread's current device. On a new thread that is GPU 0, where
  // every worker of the node would then create a CUDA context. So the device is set first, and
  // errors are ignored, because that call can fail on a broken GPU.
  c10::cuda::OptionalCUDAGuard guard;
  std::ignore = Catch([&] { guard.set_device(device_); });
  call(std::exchange(comm_, nullptr));
}

absl::Status NcclApi::AllReduce(const void* input, void* output, size_t count, at::ScalarType type,
                                Reduction reduction) {
  return Checked("ncclAllReduce", ncclAllReduce(input, output, count, NcclType(type),
                                                NcclOp(reduction), comm_, stream_));
}

absl::Status NcclApi::ReduceScatter(const void* input, void* output, size_t output_count,
                                    at::ScalarType type, Reduction reduction) {
  return Checked("ncclReduceScatter", ncclReduceScatter(input, output, output_count, NcclType(type),
                                                        NcclOp(reduction), comm_, stream_));
}

absl::Status NcclApi::AllGather(const void* input, void* output, size_t input_bytes) {
  return Checked("ncclAllGather",
                 ncclAllGather(input, output, input_bytes, ncclUint8, comm_, stream_));
}

absl::Status NcclApi::Broadcast(void* buffer, size_t bytes, int root) {
  return Checked("ncclBroadcast",
                 ncclBroadcast(buffer, buffer, bytes, ncclUint8, root, comm_, stream_));
}

absl::Status NcclApi::Send(const void* buffer, size_t bytes, int peer) {
  return Checked("ncclSend", ncclSend(buffer, bytes, ncclUint8, peer, comm_, stream_));
}

absl::Status NcclApi::Receive(void* buffer, size_t bytes, int peer) {
  return Checked("ncclRecv", ncclRecv(buffer, bytes, ncclUint8, peer, comm_, stream_));
}

absl::Status NcclApi::GroupStart() { return Checked("ncclGroupStart", ncclGroupStart()); }
absl::Status NcclApi::GroupEnd() { return Checked("ncclGroupEnd", ncclGroupEnd()); }

absl::Status NcclApi::Checked(std::string_view call, ncclResult_t code) const {
  if (code == ncclSuccess || code == ncclInProgress) return absl::OkStatus();
  v1::Error error = DeviceError(
      device_, call, code, absl::StrCat(ncclGetErrorString(code), " ", ncclGetLastError(nullptr)));
  if (code != ncclSystemError && code != ncclRemoteError) return ToStatus(error);
  // A peer's death can show up as either code. ncclSystemError may also be a local problem, such as
  // a full /dev/shm, so only ncclRemoteError counts as a network fault.
  if (code == ncclRemoteError) error.set_kind(v1::Error::NETWORK_FAULT);
  return ToStatus(error, absl::StatusCode::kUnavailable);
}

std::string NcclVersion() {
  int code = 0;
  ncclGetVersion(&code);
  return absl::StrCat(code / 10000, ".", code / 100 % 100, ".", code % 100);
}

}  // namespace rankherd
