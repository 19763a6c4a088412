#include "worker/memory/host_memory.h"

#include <sys/mman.h>

#include <new>

#include "common/log.h"
#include "rankherd/progress.h"
#include "worker/memory/device.h"

#if RANKHERD_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace rankherd {

std::shared_ptr<PagePinner> PagePinner::For([[maybe_unused]] at::Device device) {
#if RANKHERD_WITH_CUDA
  // LibTorch's pinned allocator is not used, because it rounds each size up to a power of two.
  class CudaPinner final : public PagePinner {
    absl::Status Pin(void* pages, size_t bytes) override {
      const cudaError_t code = cudaHostRegister(pages, bytes, cudaHostRegisterDefault);
      if (code == cudaSuccess) return absl::OkStatus();
      cudaGetLastError();  // Clears the error, which LibTorch's next check would otherwise find.
      return absl::ResourceExhaustedError(
          absl::StrCat("cudaHostRegister: ", cudaGetErrorString(code)));
    }
    void Unpin(void* pages) override { cudaHostUnregister(pages); }
  };
  if (device.is_cuda()) return std::make_shared<CudaPinner>();
#endif
  return nullptr;
}

// The default budget for pinning is 1/32 of the host's memory. Eight workers, each with a policy
// and a reference model, then pin at most half of a node.
HostMemory::HostMemory(std::shared_ptr<PagePinner> pinner, const wire::HostUse& use)
    : pinner_(std::move(pinner)),
      offload_(use.offload()),
      budget_bytes_(use.has_pinned_bytes() ? use.pinned_bytes() : TotalMemory(at::kCPU) / 32) {}

at::Tensor HostMemory::Zeros(int64_t elements, at::ScalarType type, bool pin) {
  if (elements == 0) return at::empty({0}, type);
  const size_t bytes = elements * c10::elementSize(type);
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  std::shared_ptr<PagePinner> pinned_by;
  if (pin && pinner_ != nullptr && shortfall_.ok()) {
    budget_bytes_ -= static_cast<int64_t>(bytes);
    shortfall_ = budget_bytes_ < 0 ? absl::ResourceExhaustedError("pinned_memory_gb is used up")
                                   : pinner_->Pin(pages, bytes);
    if (shortfall_.ok()) {
      pinned_by = pinner_;
    } else {
      RH_LOG(kWarning, "further host buffers are pageable, and slower: ", shortfall_.message());
    }
  }
  const auto release = [pinned_by, bytes](void* own) {
    if (pinned_by != nullptr) pinned_by->Unpin(own);
    munmap(own, bytes);
  };
  return at::from_blob(pages, {elements}, release, at::TensorOptions(at::kCPU).dtype(type));
}

Weights HostMemory::Zeros(const WeightLayout& layout, at::ScalarType type, bool pin) {
  Weights weights = {.layout = std::make_shared<WeightLayout>(layout), .blocks = {}};
  for (size_t block = 0; block < layout.blocks.size(); ++block) {
    ReportProgress();
    weights.blocks.push_back(Zeros(layout.HeldElements(block),
                                   layout.blocks[block].is_constant ? at::kFloat : type, pin));
  }
  return weights;
}

}  // namespace rankherd
