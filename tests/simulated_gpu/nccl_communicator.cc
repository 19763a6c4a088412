#include "tests/simulated_gpu/nccl_communicator.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <utility>

#include "tests/simulated_gpu/launches.h"
#include "tests/simulated_gpu/memory.h"
#include "tests/simulated_gpu/process.h"

namespace rankherd::simulated_gpu {
namespace {

// NCCL's needs depend on the topology. These are of the size that it takes on a node of H100s.
constexpr size_t kCommunicatorBytes = 512 << 20;
constexpr size_t kConnectionBytes = 64 << 20;

struct Place {
  bool operator==(const Place&) const = default;

  size_t host;
  int64_t gpu;
};

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// NCCL's guide allows kernels of two communicators to be in flight only in a fixed launch order.
void CheckLaunchOrder(const void* communicator, const Event& kernel) {
  static const bool ordered = Variable("NCCL_LAUNCH_ORDER_IMPLICIT") == "1";
  static thread_local const void* previous_communicator = nullptr;
  static thread_local Event previous_kernel;
  if (!ordered && previous_communicator != communicator && !previous_kernel.Reached())
    Violation("kernels of two communicators overlap without NCCL_LAUNCH_ORDER_IMPLICIT=1");
  previous_communicator = communicator;
  previous_kernel = kernel;
}

// These are the words by which `doctor` knows NCCL's transport.
void LogSocketTransport() {
  std::FILE* log = std::fopen(Variable("NCCL_DEBUG_FILE").c_str(), "ae");
  if (log == nullptr) return;
  std::fputs("NCCL INFO Channel 00/0 : [send] via NET/Socket/0\n", log);
  std::fclose(log);
}

}  // namespace

NcclCommunicator::NcclCommunicator(const std::string& id, int rank, int size, bool blocking)
    : rank_(rank), size_(size), device_(CurrentDevice()), blocking_(blocking), links_(rank, size) {
  UseContext("ncclCommInitRank");
  if (TakeMemory(kCommunicatorBytes)) {
    connecting_ = std::thread(&NcclCommunicator::Connect, this, id);
    if (blocking) connecting_.join();
  } else {
    state_ = ncclUnhandledCudaError;
  }
}

NcclCommunicator::~NcclCommunicator() {
  if (connecting_.joinable()) connecting_.join();
  GiveBack(Owner::kNccl, memory_bytes_);
}

bool NcclCommunicator::TakeMemory(size_t bytes) {
  if (!Claim(Owner::kNccl, bytes)) return false;
  memory_bytes_ += bytes;
  return true;
}

void NcclCommunicator::Connect(const std::string& id) {
  const Place own = {std::hash<std::string>()(Variable("NCCL_HOSTID")), InstalledIndexOf(device_)};
  std::vector<Place> places(size_, own);
  std::vector<Traffic> by_peer(size_);
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    by_peer[peer] = {{std::as_bytes(std::span(&own, 1))},
                     {std::as_writable_bytes(std::span(&places[peer], 1))}};
  }
  if (!links_.Connect(id) || !links_.Exchange(by_peer)) {
    state_ = ncclRemoteError;
    return;
  }
  if (std::ranges::count(places, own.host, &Place::host) < size_) LogSocketTransport();
  // NCCL refuses two ranks on one GPU of one host.
  state_ = std::ranges::count(places, own) > 1 ? ncclInvalidUsage : ncclSuccess;
}

ncclResult_t NcclCommunicator::Poll() {
  if (const std::optional<std::string> code = Fault(kNcclFails))
    return static_cast<ncclResult_t>(std::stoi(*code));
  if (!deferred_) return state_;
  if (--polls_until_deferred_ > 0) return ncclInProgress;
  const ncclResult_t result = deferred_();
  if (result == ncclInProgress) return result;
  deferred_ = nullptr;
  if (result != ncclSuccess) state_ = result;
  return state_;
}

ncclResult_t NcclCommunicator::Defer(const char* call, std::function<ncclResult_t()> action) {
  if (deferred_ || state_ == ncclInProgress)
    Violation(std::string(call) + " was called while the communicator's last call was in progress");
  if (state_ != ncclSuccess) return state_;
  if (blocking_) return action();
  deferred_ = std::move(action);
  polls_until_deferred_ = 2;
  return ncclInProgress;
}

ncclResult_t NcclCommunicator::Launch(NcclKernel kernel) {
  UseContext("a collective");
  return Defer("a collective", [this, shared = std::make_shared<NcclKernel>(std::move(kernel))] {
    return Submit(shared);
  });
}

ncclResult_t NcclCommunicator::Submit(const std::shared_ptr<NcclKernel>& kernel) {
  Stream& stream = Stream::Of(kernel->stream, "a collective");
  for (const std::string& connection : kernel->connections) {
    if (!connections_.insert(connection).second) continue;
    if (stream.capture() != nullptr) Violation("NCCL has to connect to a peer during a capture");
    if (!TakeMemory(kConnectionBytes)) return ncclUnhandledCudaError;
  }
  CountKernel(stream);
  if (stream.capture() != nullptr) {
    if (!blocking_) Violation("a non-blocking communicator cannot launch into a CUDA graph");
    if (Variable("NCCL_GRAPH_REGISTER") != "0")
      Violation("a collective is captured without NCCL_GRAPH_REGISTER=0");
    stream.Submit([this, kernel, held = in_graphs_] { Run(*kernel); });
    return ncclSuccess;
  }
  stream.WaitFor(last_kernel_);
  stream.Submit([this, kernel] { Run(*kernel); });
  last_kernel_ = stream.Record();
  CheckLaunchOrder(this, last_kernel_);
  return ncclSuccess;
}

void NcclCommunicator::Run(NcclKernel kernel) {
  const auto gather_stalls = [&] { return kernel.is_large_gather && Fault(kGathersStall); };
  if (gather_stalls()) Count(&Counts::stalled_gathers);
  while ((Fault(kLinksStall) || gather_stalls()) && !links_.aborted()) Nap();
  if (!links_.Exchange(kernel.by_peer, Fault(kProxyLags).has_value())) {
    // A kernel whose peer has gone spins until it is aborted, and then stores what it has.
    state_ = ncclRemoteError;
    while (!links_.aborted()) Nap();
    for (const Traffic& traffic : kernel.by_peer) {
      for (const std::span<std::byte> missing : traffic.in)
        std::ranges::fill(missing, std::byte{0xff});
    }
  }
  if (kernel.finish) kernel.finish();
}

ncclResult_t NcclCommunicator::Finalize() {
  return Defer("ncclCommFinalize", [this] {
    return last_kernel_.Reached() && !Fault(kFinalizeBlocks) ? ncclSuccess : ncclInProgress;
  });
}

void NcclCommunicator::AwaitGraphs() const {
  while (in_graphs_.use_count() > 1) Nap();
}

void NcclCommunicator::Destroy() {
  if (deferred_) Violation("ncclCommDestroy was called while another call was in progress");
  AwaitGraphs();
  last_kernel_.Await();
  links_.Flush();
  cudaSetDevice(CurrentDevice());
}

void NcclCommunicator::Abort() {
  Count(&Counts::aborted_communicators);
  if (Fault(kAbortBlocks)) dprintf(STDERR_FILENO, "simulated GPU: the abort blocks\n");
  while (Fault(kAbortBlocks)) Nap();
  links_.Abort();
  AwaitGraphs();
  last_kernel_.Await();
  // NCCL works on the communicator's device, and then sets the one that its caller had.
  cudaSetDevice(CurrentDevice());
}

}  // namespace rankherd::simulated_gpu
