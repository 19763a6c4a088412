#include "tests/cluster/conformance.h"

#include <map>
#include <thread>

#include "common/status.h"
#include "runtime/exception.h"
#include "tests/support/simulated_gpus.h"

namespace rankherd {
namespace {

constexpr std::array kNumberTypes = {at::kFloat, at::kDouble, at::kBFloat16, at::kInt, at::kLong};
constexpr std::array kOpaqueTypes = {at::kFloat, at::kBool, at::kShort};
// Empty, tiny, odd, and large enough for the libraries' other algorithms.
constexpr std::array<int64_t, 4> kCounts = {0, 1, 1003, 600'001};

void Require(bool holds, std::string_view what) {
  if (!holds) throw std::runtime_error(absl::StrCat("not so: ", what));
}

struct Cases {
  // What `from` contributes. Small whole numbers, so that sums are exact in every type and order.
  at::Tensor Data(int from, int64_t count, at::ScalarType type = at::kFloat) const {
    return ((at::arange(count, device) * (from + 2) + from) % 13).to(type);
  }

  at::Tensor Blank(int64_t count, at::ScalarType type = at::kFloat) const {
    return at::full({count}, 99, at::TensorOptions(device).dtype(at::kInt)).to(type);
  }

  // [ranks, count]
  at::Tensor Everyone(int64_t count, at::ScalarType type = at::kFloat) const {
    std::vector<at::Tensor> rows(size);
    for (int from = 0; from < size; ++from) rows[from] = Data(from, count, type);
    return at::stack(rows);
  }

  at::Tensor Reduced(int64_t count, at::ScalarType type, Reduction reduction) const {
    const at::Tensor all = Everyone(count, type);
    return reduction == Reduction::kSum   ? all.sum(0).to(type)
           : reduction == Reduction::kMax ? all.amax(0)
                                          : all.amin(0);
  }

  template <class Types, class Check>
  static void ForEach(const Types& types, Check check) {
    for (const at::ScalarType type : types) {
      for (const int64_t count : kCounts)
        Require(check(count, type), absl::StrCat(c10::toString(type), "[", count, "] is right"));
    }
  }

  void AllReduce() const {
    for (const Reduction reduction : {Reduction::kSum, Reduction::kMax, Reduction::kMin}) {
      ForEach(kNumberTypes, [&](int64_t count, at::ScalarType type) {
        const at::Tensor tensor = Data(rank, count, type);
        group.AllReduce(tensor, reduction, "test").Wait();
        return tensor.equal(Reduced(count, type, reduction));
      });
    }
  }

  void SameBits() const {
    for (const int64_t count : kCounts) {
      const at::Tensor sum = (Data(rank, count) + 0.1).log() * 1e3;
      group.AllReduce(sum, Reduction::kSum, "inexact").Wait();
      const at::Tensor first = sum.clone();
      group.Broadcast(first, 0, "compare").Wait();
      Require(first.equal(sum), "all ranks have the same sum");
    }
  }

  void AllGather() const {
    ForEach(kOpaqueTypes, [&](int64_t count, at::ScalarType type) {
      const at::Tensor output = Blank(count * size, type);
      group.AllGather(output, Data(rank, count, type), "test").Wait();
      return output.equal(Everyone(count, type).flatten());
    });
  }

  void ReduceScatter() const {
    ForEach(kNumberTypes, [&](int64_t count, at::ScalarType type) {
      const at::Tensor input = Data(rank, count * size, type);
      const at::Tensor output = Blank(count, type);
      group.ReduceScatter(output, input, Reduction::kSum, "test").Wait();
      return output.equal(
                 Reduced(count * size, type, Reduction::kSum).narrow(0, rank * count, count)) &&
             input.equal(Data(rank, count * size, type));
    });
  }

  void AllToAll() const {
    ForEach(kOpaqueTypes, [&](int64_t count, at::ScalarType type) {
      // Uneven, and rank 0 sends nothing at all.
      const auto part = [&](int from, int to) {
        return Data(from * size + to, count * ((from * (to + 1)) % 3), type);
      };
      std::vector<at::Tensor> sent;
      std::vector<at::Tensor> expected;
      std::vector<int64_t> send_counts;
      std::vector<int64_t> receive_counts;
      for (int peer = 0; peer < size; ++peer) {
        send_counts.push_back(sent.emplace_back(part(rank, peer)).numel());
        receive_counts.push_back(expected.emplace_back(part(peer, rank)).numel());
      }
      const at::Tensor output = Blank(at::cat(expected).numel(), type);
      group.AllToAll(output, receive_counts, at::cat(sent), send_counts, "test").Wait();
      return output.equal(at::cat(expected));
    });
  }

  void Broadcast() const {
    for (int root = 0; root < size; ++root) {
      ForEach(kOpaqueTypes, [&](int64_t count, at::ScalarType type) {
        const at::Tensor tensor = Data(rank, count, type);
        group.Broadcast(tensor, root, "test").Wait();
        return tensor.equal(Data(root, count, type));
      });
    }
  }

  // Every ordered pair in turn, two messages at a time, while the other ranks take no part.
  void SendAndReceive() const {
    for (int pair = 0; pair < size * size; ++pair) {
      const int from = pair / size;
      const int to = pair % size;
      if (from == to || (rank != from && rank != to)) continue;
      ForEach(kOpaqueTypes, [&](int64_t count, at::ScalarType type) {
        const auto start = [&](const at::Tensor& tensor) {
          return rank == from ? group.Send(tensor, to, "test")
                              : group.Receive(tensor, from, "test");
        };
        const at::Tensor first = Data(rank, count, type);
        const at::Tensor second = Data(rank + size, count, type);
        Work first_work = start(first);
        start(second).Wait();
        first_work.Wait();
        return first.equal(Data(from, count, type)) && second.equal(Data(from + size, count, type));
      });
    }
    group.Barrier("still in step").Wait();
  }

  // The last rank comes late. Clocks are compared, and no duration is.
  void Barrier() const {
    const auto now = [] { return std::chrono::steady_clock::now().time_since_epoch().count(); };
    if (rank == size - 1) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    const int64_t entered = now();
    group.Barrier("test").Wait();
    group.Settle();
    const int64_t left = now();
    for (const std::string& other : ValueOrThrow(rendezvous.AllGather(absl::StrCat(entered)))) {
      Require(left >= std::stoll(other), "nobody leaves before all have entered");
    }
  }

  void Overlap() const {
    std::vector<at::Tensor> tensors;
    std::vector<Work> works;
    works.reserve(40);
    for (int64_t i = 0; i < 40; ++i) {
      works.push_back(group.AllReduce(tensors.emplace_back(Data(rank, 1 + i * i * 50)),
                                      Reduction::kSum, "test"));
    }
    for (size_t i = works.size(); i-- > 0;) {
      works[i].Wait();
      Require(tensors[i].equal(Reduced(tensors[i].numel(), at::kFloat, Reduction::kSum)),
              "each has its own result");
    }
  }

  // The last rank never joins, so only the abort can release the others.
  void Abort() const {
    const auto reduce = [&] {
      group.AllReduce(Data(rank, 5), Reduction::kSum, "test").Wait();
      group.Settle();
    };
    reduce();
    if (rank != size - 1) {
      const std::jthread aborter([&] {
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
        group.Abort();
      });
      // A rank may also learn of a neighbour's abort before its own.
      Require(!Catch(reduce).ok(), "the wait is released with an error");
    }
    ThrowIfError(rendezvous.AllGather("").status());
    group.Abort();
    Require(size == 1 || absl::IsAborted(Catch(reduce)), "later calls are refused");
  }

  // Rank 0 is done, and drops its communicator, before what it has sent has left.
  void Close() const {
    const bool lags = rank == 0 && device.is_cuda() && GpusAreSimulated();
    if (lags) BeginGpuFault(simulated_gpu::kProxyLags);
    const at::Tensor tensor = Data(rank, 1003);
    group.AllReduce(tensor, Reduction::kSum, "last").Wait();
    group.Settle();
    if (lags) EndGpuFault(simulated_gpu::kProxyLags);
    Require(tensor.equal(Reduced(1003, at::kFloat, Reduction::kSum)), "the last sum is right");
  }

  void Misuse() const {
    const auto refused = [](auto call) {
      return absl::IsFailedPrecondition(Catch([&] { call().Wait(); }));
    };
    Require(refused([&] { return group.AllGather(Blank(size + 1), Blank(1), "test"); }),
            "a wrong size is refused");
    Require(refused([&] { return group.Broadcast(Blank(1), size, "test"); }),
            "a wrong root is refused");
    Require(refused([&] { return group.Send(Blank(1), rank, "test"); }),
            "a send to oneself is refused");
    Require(refused([&] { return group.Broadcast(Blank(4).view({2, 2}).t(), 0, "test"); }),
            "strides are refused");
    Require(refused([&] { return group.AllReduce(Blank(1, at::kBool), Reduction::kSum, "test"); }),
            "a bool sum is refused");
    group.Barrier("still usable").Wait();
  }

  Communicator& group;
  Rendezvous& rendezvous;
  at::Device device;
  int rank = group.rank();
  int size = group.size();
};

}  // namespace

void RunConformanceCase(const std::string& name, Communicator& group, Rendezvous& rendezvous,
                        at::Device device) {
  static const std::map<std::string, void (Cases::*)() const> kCases = {
      {"all_reduce", &Cases::AllReduce}, {"same_bits", &Cases::SameBits},
      {"all_gather", &Cases::AllGather}, {"reduce_scatter", &Cases::ReduceScatter},
      {"all_to_all", &Cases::AllToAll},  {"broadcast", &Cases::Broadcast},
      {"send", &Cases::SendAndReceive},  {"barrier", &Cases::Barrier},
      {"overlap", &Cases::Overlap},      {"abort", &Cases::Abort},
      {"close", &Cases::Close},          {"misuse", &Cases::Misuse}};
  (Cases{group, rendezvous, device}.*kCases.at(name))();
  if (name != "abort") group.Settle();
}

}  // namespace rankherd
