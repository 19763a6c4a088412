#include "tests/cluster/mishaps.h"

#include <csignal>
#include <functional>
#include <map>

#include "absl/time/clock.h"
#include "collectives/nccl_backend.h"
#include "collectives/ucc_backend.h"
#include "collectives/watchdog.h"
#include "common/status.h"
#include "rankherd/progress.h"

namespace rankherd {
namespace {

// As a host does in cudaStreamSynchronize: no progress, and no polling.
[[noreturn]] void BlockInCuda() {
  while (true) pause();
}

class TimedEvent final : public StreamEvent {
 public:
  explicit TimedEvent(absl::Time when) : when_(when) {}
  absl::StatusOr<bool> Reached() override { return absl::Now() >= when_; }

 private:
  absl::Time when_;
};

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

  std::map<std::string, std::function<void()>> DeviceFaults() const {
    const auto run_ahead = [this] {
      gpu.host_runs_ahead = true;
      Sum(first, "a").Wait();
      Sum(first, "b").Wait();
    };
    return {
        {"compute_stalls", [=, this] { gpu.compute_stalls = odd, run_ahead(), BlockInCuda(); }},
        {"links_stall", [=, this] { gpu.links_stall = true, run_ahead(), BlockInCuda(); }},
        {"links_stall_at_start",
         [=, this] {
           const DeclaredWait wait(DeclaredWait::Limit::kStartup, "connecting");
           gpu.links_stall = true, run_ahead(), absl::SleepFor(absl::Seconds(4)),
           gpu.links_stall = false;
           first.Settle();
         }},
        {"system_error",
         [=, this] {
           gpu.links_stall = true, run_ahead(), gpu.async_error = odd ? 2 : 6, BlockInCuda();
         }},
        {"async_error",
         [=, this] {
           gpu.links_stall = true, run_ahead(), gpu.async_error = odd ? 1 : 0, BlockInCuda();
         }},
        {"mismatch_breaks_another",
         [this] {
           gpu.host_runs_ahead = true;
           Sum(first, odd ? "b" : "a").Wait();
           gpu.host_runs_ahead = false;
           Sum(second, "all have made the first").Wait();
           if (rank == 0)
             throw std::runtime_error("CUDA error: an illegal memory access was encountered");
         }},
        {"abort_blocks",
         [this] {
           gpu.abort_blocks = true;
           Sum(second, "ready").Wait();
           if (odd) raise(SIGKILL);
           Sum(first, "a").Wait();
         }},
        {"slow_device",
         [] {
           for (int layer = 1; layer <= 40; ++layer) {
             Watchdog::Get().Follow(
                 std::make_unique<TimedEvent>(absl::Now() + layer * absl::Milliseconds(100)));
           }
           absl::SleepFor(absl::Seconds(4));
         }},
    };
  }

  Communicator& first;
  Communicator& second;
  at::Device device;
  SimulatedGpu& gpu;
  int rank = first.rank();
  bool odd = rank == 1;
};

}  // namespace

std::unique_ptr<Communicator> ConnectThrough(const std::string& backend, Rendezvous& group,
                                             at::Device device, const SimulatedGpu& gpu) {
  if (backend != "SimulatedNccl") return Communicator::Connect(group, device);
  return std::make_unique<Communicator>(group, device, [&]() -> absl::StatusOr<Backends> {
    return Backends{ValueOrThrow(ConnectNccl(group, NewSimulatedNccl(gpu))),
                    ValueOrThrow(ConnectUccForGuards(group))};
  });
}

void RunMishap(const std::string& name, Communicator& first, Communicator& second,
               at::Device device, SimulatedGpu& gpu) {
  const Ranks ranks = {first, second, device, gpu};
  auto mishaps = ranks.Mismatches();
  mishaps.merge(ranks.Ties());
  mishaps.merge(ranks.DeviceFaults());
  ranks.Sum(first, "in step").Wait();
  mishaps.at(name)();
  first.Settle();
  second.Settle();
}

}  // namespace rankherd
