// NCCL's calls. Every collective is one direct exchange between all ranks, and sums are taken in
// the order of the ranks.
#include <nccl.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <optional>
#include <random>
#include <utility>

#include "tests/simulated_gpu/memory.h"
#include "tests/simulated_gpu/nccl_communicator.h"
#include "tests/simulated_gpu/process.h"

namespace rankherd::simulated_gpu {
namespace {

using Bytes = std::span<std::byte>;

NcclCommunicator& CommunicatorOf(ncclComm_t handle) {
  return *reinterpret_cast<NcclCommunicator*>(handle);
}

// Part `index` of a device buffer with parts of `count` elements. It is empty if values are
// skipped.
Bytes PartOf(const void* buffer, size_t count, ncclDataType_t type, int index = 0) {
  const size_t bytes = count * (type == ncclUint8                          ? 1
                                : type == ncclBfloat16                     ? 2
                                : type == ncclInt32 || type == ncclFloat32 ? 4
                                                                           : 8);
  std::byte* first = BackingOf(static_cast<const std::byte*>(buffer) + index * bytes, bytes);
  return {first, SkipsValuesOf(bytes) ? 0 : bytes};
}

void CopyBytes(Bytes to, std::span<const std::byte> from) {
  std::memmove(to.data(), from.data(), from.size());
}

// Each sum is rounded, as on a GPU.
struct Bf16 {
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
  bool operator<(Bf16 other) const { return static_cast<float>(*this) < static_cast<float>(other); }
  Bf16 operator+(Bf16 other) const {
    const float sum = static_cast<float>(*this) + static_cast<float>(other);
    const auto wide = std::bit_cast<uint32_t>(sum);
    return {
        static_cast<uint16_t>(std::isnan(sum) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16)};
  }

  uint16_t bits;
};

template <class Number>
void ReduceInto(Bytes total, Bytes term, ncclRedOp_t op) {
  auto* totals = reinterpret_cast<Number*>(total.data());
  const auto* terms = reinterpret_cast<const Number*>(term.data());
  const std::span sums(totals, total.size() / sizeof(Number));
  std::transform(sums.begin(), sums.end(), terms, totals, [op](Number a, Number b) {
    return op == ncclSum ? a + b : op == ncclMax ? std::max(a, b) : std::min(a, b);
  });
}

// `scatter` gives each peer its own part of the input. Otherwise all get the same.
ncclResult_t Reduce(const void* input, void* output, size_t count, ncclDataType_t type,
                    ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream, bool scatter) {
  NcclCommunicator& communicator = CommunicatorOf(handle);
  const int rank = communicator.rank();
  const auto part_for = [&](int peer) { return PartOf(input, count, type, scatter ? peer : 0); };
  const Bytes own = part_for(rank);
  const auto terms = std::make_shared<std::vector<std::vector<std::byte>>>(
      communicator.size(), std::vector<std::byte>(own.size()));
  NcclKernel kernel = {stream, {"ring"}, std::vector<Traffic>(communicator.size())};
  for (int peer = 0; peer < communicator.size(); ++peer) {
    if (peer != rank) kernel.by_peer[peer] = {{part_for(peer)}, {(*terms)[peer]}};
  }
  const auto reduce = type == ncclFloat32    ? &ReduceInto<float>
                      : type == ncclFloat64  ? &ReduceInto<double>
                      : type == ncclBfloat16 ? &ReduceInto<Bf16>
                      : type == ncclInt32    ? &ReduceInto<int32_t>
                                             : &ReduceInto<int64_t>;
  kernel.finish = [=, result = PartOf(output, count, type)] {
    CopyBytes((*terms)[rank], own);
    for (size_t peer = 1; peer < terms->size(); ++peer) reduce(terms->front(), (*terms)[peer], op);
    CopyBytes(result, terms->front());
  };
  return communicator.Launch(std::move(kernel));
}

// The sends and receives between ncclGroupStart and ncclGroupEnd, which become one kernel.
struct OpenGroup {
  ncclComm_t communicator = nullptr;
  NcclKernel kernel;
  std::shared_ptr<std::byte> signal = std::make_shared<std::byte>();
};
thread_local std::optional<OpenGroup> open_group;

// A receiver signals that it has begun, and no send ends before that signal.
ncclResult_t SendOrReceive(bool sending, Bytes data, int peer, ncclComm_t handle,
                           cudaStream_t stream) {
  const bool alone = !open_group;
  OpenGroup& group = alone ? open_group.emplace() : *open_group;
  group.communicator = handle;
  group.kernel.stream = stream;
  group.kernel.by_peer.resize(CommunicatorOf(handle).size());
  group.kernel.connections.insert((sending ? "to " : "from ") + std::to_string(peer));
  Traffic& traffic = group.kernel.by_peer.at(peer);
  const Bytes signal(group.signal.get(), 1);
  if (sending) {
    traffic.out.emplace_back(data);
    traffic.in.push_front(signal);
  } else {
    traffic.in.push_back(data);
    traffic.out.emplace_front(signal);
  }
  return alone ? ncclGroupEnd() : ncclSuccess;
}

}  // namespace

extern "C" {

const char* ncclGetLastError(ncclComm_t /*communicator*/) { return "(simulated)"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "simulated-nccl-%d-%u", getpid(),
                std::random_device()());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  auto* communicator = new NcclCommunicator(id.internal, rank, size, config->blocking != 0);
  *handle = reinterpret_cast<ncclComm_t>(communicator);
  return config->blocking != 0 ? communicator->Poll() : ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  *state = CommunicatorOf(handle).Poll();
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) { return CommunicatorOf(handle).Finalize(); }

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  std::unique_ptr<NcclCommunicator>(&CommunicatorOf(handle))->Destroy();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  std::unique_ptr<NcclCommunicator>(&CommunicatorOf(handle))->Abort();
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
  return Reduce(input, output, count, type, op, handle, stream, /*scatter=*/false);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
  return Reduce(input, output, count, type, op, handle, stream, /*scatter=*/true);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t handle, cudaStream_t stream) {
  NcclCommunicator& communicator = CommunicatorOf(handle);
  const Bytes own = PartOf(input, count, type);
  NcclKernel kernel = {stream, {"ring"}, std::vector<Traffic>(communicator.size())};
  for (int peer = 0; peer < communicator.size(); ++peer) {
    if (peer != communicator.rank())
      kernel.by_peer[peer] = {{own}, {PartOf(output, count, type, peer)}};
  }
  kernel.is_large_gather = own.size() > 64;
  kernel.finish = [=, rank = communicator.rank(), size = communicator.size(),
                   may_be_damaged = kernel.is_large_gather] {
    CopyBytes(PartOf(output, count, type, rank), own);
    for (int peer = 0; may_be_damaged && peer < size && Fault(kGathersAreDamaged); ++peer) {
      if (peer != rank) PartOf(output, count, type, peer)[0] ^= std::byte{1};
    }
  };
  return communicator.Launch(std::move(kernel));
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t handle, cudaStream_t stream) {
  NcclCommunicator& communicator = CommunicatorOf(handle);
  const Bytes result = PartOf(output, count, type);
  NcclKernel kernel = {stream, {"ring"}, std::vector<Traffic>(communicator.size())};
  if (communicator.rank() == root) {
    const Bytes own = PartOf(input, count, type);
    for (int peer = 0; peer < communicator.size(); ++peer) {
      if (peer != root) kernel.by_peer[peer].out = {own};
    }
    kernel.finish = [=] { CopyBytes(result, own); };
  } else {
    kernel.by_peer.at(root).in = {result};
  }
  return communicator.Launch(std::move(kernel));
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  return SendOrReceive(/*sending=*/true, PartOf(input, count, type), peer, handle, stream);
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  return SendOrReceive(/*sending=*/false, PartOf(output, count, type), peer, handle, stream);
}

ncclResult_t ncclGroupStart() {
  open_group.emplace();
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (!open_group) return ncclInvalidUsage;
  OpenGroup group = std::move(*open_group);
  open_group.reset();
  if (group.communicator == nullptr) return ncclSuccess;
  NcclCommunicator& communicator = CommunicatorOf(group.communicator);
  const Traffic own = std::exchange(group.kernel.by_peer[communicator.rank()], {});
  group.kernel.finish = [own, signal = group.signal] {
    for (size_t i = 0; i < own.in.size(); ++i) CopyBytes(own.in[i], own.out.at(i));
  };
  return communicator.Launch(std::move(group.kernel));
}
}

}  // namespace rankherd::simulated_gpu
