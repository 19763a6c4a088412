#include "collectives/nccl_headroom.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <bit>

#include "batch/work_sizes.h"

namespace rankherd {
namespace {

// The allocator leaves this many bytes to CUDA's context and NCCL, or fewer on a small GPU.
constexpr double kHeadroomBytes = int64_t{4} << 30;
// NCCL allocates fewer bytes than this for one new communicator or algorithm.
constexpr size_t kWantedFreeBytes = size_t{2} << 30;

// Returns the free and the total bytes.
std::pair<size_t, size_t> MemoryOf(at::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  std::pair<size_t, size_t> bytes;
  C10_CUDA_CHECK(cudaMemGetInfo(&bytes.first, &bytes.second));
  return bytes;
}

}  // namespace

NcclHeadroom::NcclHeadroom(at::Device device) : device_(device) {
  namespace allocator = c10::cuda::CUDACachingAllocator;
  const auto total = static_cast<double>(MemoryOf(device).second);
  const double share = std::max(kUsableShareOfGpu, 1 - kHeadroomBytes / total);
  if (share < allocator::getMemoryFraction(device.index()))
    allocator::setMemoryFraction(share, device.index());
  ReleaseCacheIfTight();
}

void NcclHeadroom::Prepare(const Collective& collective) {
  const size_t before = used_.size();
  const auto size_class = static_cast<int>(
      std::bit_width(collective.output.defined() ? collective.output.nbytes() : 0));
  used_.emplace(collective.operation, collective.point_to_point() ? collective.peer : size_class);
  for (int peer = 0; peer < std::ssize(collective.send_bytes); ++peer) {
    if (collective.send_bytes[peer] > 0) used_.emplace(Operation::kSend, peer);
    if (collective.receive_bytes[peer] > 0) used_.emplace(Operation::kReceive, peer);
  }
  if (used_.size() > before) ReleaseCacheIfTight();
}

void NcclHeadroom::ReleaseCacheIfTight() const {
  if (MemoryOf(device_).first < kWantedFreeBytes) c10::cuda::CUDACachingAllocator::emptyCache();
}

}  // namespace rankherd
