#include "tests/cluster/mishaps.h"

#include <csignal>
#include <functional>
#include <map>

#include "absl/time/clock.h"
#include "common/status.h"
#include "rankherd/progress.h"
#include "tests/support/simulated_gpus.h"
#include "worker/memory/device.h"

namespace rankherd {
namespace {

// As a host does in cudaStreamSynchronize: no progress, and no polling.
[[noreturn]] void BlockInCuda() {
  while (true) pause();
}

struct Ranks {
  at::Tensor Ones(at::IntArrayRef shape, at::ScalarType type = at::kFloat) const {
    return at::ones(shape, at::TensorOptions(device).dtype(type));
  }
  Work Sum(Communicator& group, std::string_view label) const {
    return group.AllReduce(Ones({4, 6}), Reduction::kSum, label);
  }

  // In each of these, rank 1 is the odd one out.
  std::map<std::string, std::function<void()>> Mismatches() const {
    const auto sum = [this](const at::Tensor& tensor) {
      first.AllReduce(tensor, Reduction::kSum, "a").Wait();
    };
    return {
        {"operation",
         [this] { (odd ? first.Broadcast(Ones({4, 6}), 0, "a") : Sum(first, "a")).Wait(); }},
        {"size", [=, this] { sum(Ones({4, odd ? 5 : 6})); }},
        {"shape", [=, this] { sum(odd ? Ones({6, 4}) : Ones({4, 6})); }},
        {"empty", [=, this] { sum(Ones({4, odd ? 0 : 6})); }},
        {"dtype", [=, this] { sum(Ones({4, 6}, odd ? at::kInt : at::kFloat)); }},
        {"root", [this] { first.Broadcast(Ones({2}), odd ? 2 : 0, "a").Wait(); }},
        {"reduction",
         [this] {
           first.AllReduce(Ones({2}), odd ? Reduction::kMax : Reduction::kSum, "a").Wait();
         }},
        {"order",
         [this] { Sum(first, odd ? "b" : "a").Wait(), Sum(first, odd ? "a" : "b").Wait(); }},
        {"skip", [this] { odd ? void() : Sum(first, "a").Wait(), Sum(first, "b").Wait(); }},
        {"early_return", [this] { odd ? void() : Sum(first, "a").Wait(); }},
        {"one_too_many", [this] { odd ? Sum(first, "a").Wait() : void(); }},
        {"cycle",
         [this] { Sum(odd ? second : first, "a").Wait(), Sum(odd ? first : second, "a").Wait(); }},
        {"parts",
         [this] {
           const int64_t part = odd ? 3 : 2;
           first.AllToAll(Ones({6}), {2, 2, 2}, Ones({2 * part + 2}), {part, 2, part}, "a").Wait();
         }},
    };
  }

  // Between ranks 0 and 1, if any.
  std::map<std::string, std::function<void()>> Ties() const {
    return {
        {"none", [] {}},
        {"send_size",
         [this] {
           if (rank < 2)
             (odd ? first.Receive(Ones({5}), 0, "a") : first.Send(Ones({4}), 1, "a")).Wait();
         }},
        {"no_send", [this] { odd ? first.Receive(Ones({5}), 0, "a").Wait() : void(); }},
        {"third_is_late",
         [this] {
           for (; rank == 2; absl::SleepFor(absl::Milliseconds(50))) ReportProgress();
           Sum(first, odd ? "b" : "a").Wait();
         }},
    };
  }

  void RunAhead() const {
    Sum(first, "a").Wait();
    Sum(first, "b").Wait();
  }

  [[noreturn]] void FailAsynchronously(int code) const {
    BeginGpuFault(simulated_gpu::kLinksStall);
    RunAhead();
    if (code != 0) BeginGpuFault(simulated_gpu::kNcclFails, absl::StrCat(code));
    BlockInCuda();
  }

  // Rank 1 dies while the others have a collective under way.
  void LoseARank(const char* fault) const {
    BeginGpuFault(simulated_gpu::kLinksStall);
    Sum(first, "a").Wait();
    BeginGpuFault(fault);
    ThrowIfError(rendezvous.AllGather("").status());
    if (odd) raise(SIGKILL);
    first.Settle();
  }

  // These need simulated GPUs.
  std::map<std::string, std::function<void()>> DeviceFaults() const {
    return {
        {"compute_stalls",
         [this] {
           if (odd) BeginGpuFault(simulated_gpu::kComputeStalls);
           RunAhead();
           BlockInCuda();
         }},
        {"links_stall", [this] { FailAsynchronously(0); }},
        {"links_stall_at_start",
         [this] {
           const DeclaredWait wait(DeclaredWait::Limit::kStartup, "connecting");
           BeginGpuFault(simulated_gpu::kLinksStall);
           RunAhead();
           absl::SleepFor(absl::Seconds(4));
           EndGpuFault(simulated_gpu::kLinksStall);
           first.Settle();
         }},
        {"overlap",
         [this] {
           BeginGpuFault(simulated_gpu::kLinksStall);
           std::ignore = Sum(first, "a");
           std::ignore = Sum(second, "a");
           EndGpuFault(simulated_gpu::kLinksStall);
         }},
        {"system_error", [this] { FailAsynchronously(odd ? 2 : 6); }},
        {"async_error", [this] { FailAsynchronously(odd ? 1 : 0); }},
        {"mismatch_breaks_another",
         [this] {
           Sum(first, odd ? "b" : "a").Wait();
           Sum(second, "all have made the first").Wait();
           second.Settle();
           if (rank == 0)
             throw std::runtime_error("CUDA error: an illegal memory access was encountered");
         }},
        {"abort_blocks", [this] { LoseARank(simulated_gpu::kAbortBlocks); }},
        {"events_block", [this] { LoseARank(simulated_gpu::kEventsBlock); }},
        {"slow_device",
         [this] {
           BeginGpuFault(simulated_gpu::kComputeIsSlow);
           const at::Tensor count = Ones({1});
           for (int layer = 1; layer <= 40; ++layer) {
             count.add_(1);
             ReportProgressOn(device);
           }
           count.cpu();
         }},
    };
  }

  Communicator& first;
  Communicator& second;
  Rendezvous& rendezvous;
  at::Device device;
  int rank = first.rank();
  bool odd = rank == 1;
};

}  // namespace

void RunMishap(const std::string& name, Communicator& first, Communicator& second,
               Rendezvous& rendezvous, at::Device device) {
  const Ranks ranks = {first, second, rendezvous, device};
  auto mishaps = ranks.Mismatches();
  mishaps.merge(ranks.Ties());
  mishaps.merge(ranks.DeviceFaults());
  ranks.Sum(first, "in step").Wait();
  first.Settle();
  mishaps.at(name)();
  first.Settle();
  second.Settle();
}

}  // namespace rankherd
