#include "collectives/cuda_event.h"

#include <c10/cuda/CUDAGuard.h>

#include <map>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/synchronization/mutex.h"
#include "collectives/device.h"
#include "common/status.h"

namespace rankherd {
namespace {

absl::Status CudaStatus(at::Device device, std::string_view call, cudaError_t code) {
  if (code == cudaSuccess) return absl::OkStatus();
  return ToStatus(DeviceError(device, call, code, cudaGetErrorString(code)));
}

class EventPool {
 public:
  static EventPool& Get() {
    static absl::NoDestructor<EventPool> pool;
    return *pool;
  }

  // Returns null if the device has no spare event.
  cudaEvent_t Take(at::Device device) {
    const absl::MutexLock lock(mutex_);
    std::vector<cudaEvent_t>& spares = spares_[device.index()];
    if (spares.empty()) return nullptr;
    cudaEvent_t handle = spares.back();
    spares.pop_back();
    return handle;
  }

  void Return(at::Device device, cudaEvent_t handle) {
    const absl::MutexLock lock(mutex_);
    spares_[device.index()].push_back(handle);
  }

 private:
  absl::Mutex mutex_;
  std::map<c10::DeviceIndex, std::vector<cudaEvent_t>> spares_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<CudaEvent>> CudaEvent::RecordOn(c10::cuda::CUDAStream stream) {
  const at::Device device = stream.device();
  const c10::cuda::CUDAGuard guard(device);
  cudaEvent_t handle = EventPool::Get().Take(device);
  if (handle == nullptr) {
    RH_TRY(CudaStatus(device, "cudaEventCreate",
                      cudaEventCreateWithFlags(&handle, cudaEventDisableTiming)));
  }
  std::unique_ptr<CudaEvent> event(new CudaEvent(device, handle));
  RH_TRY(CudaStatus(device, "cudaEventRecord", cudaEventRecord(handle, stream)));
  return event;
}

CudaEvent::~CudaEvent() { EventPool::Get().Return(device_, handle_); }

absl::StatusOr<bool> CudaEvent::Reached() {
  // The watchdog's thread calls this, and has no current device.
  const c10::cuda::CUDAGuard guard(device_);
  const cudaError_t state = cudaEventQuery(handle_);
  if (state == cudaErrorNotReady) {
    cudaGetLastError();  // Clears the error, which LibTorch's next check would otherwise find.
    return false;
  }
  RH_TRY(CudaStatus(device_, "cudaEventQuery", state));
  return true;
}

absl::Status CudaEvent::Await() {
  return CudaStatus(device_, "cudaEventSynchronize", cudaEventSynchronize(handle_));
}

absl::Status CudaEvent::Hold(c10::cuda::CUDAStream stream) const {
  return CudaStatus(device_, "cudaStreamWaitEvent", cudaStreamWaitEvent(stream, handle_, 0));
}

}  // namespace rankherd
