// What checking and recording add to a collective: two processes make the same all-reduces through
// the communicator and through its bare back end, in turn.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "collectives/communicator.h"
#include "collectives/ucc_backend.h"
#include "common/os/process.h"
#include "common/os/socket_link.h"
#include "common/status.h"
#include "runtime/init.h"

namespace rankherd {
namespace {

constexpr int kRounds = 15;

class Pair final : public Rendezvous {
 public:
  Pair(int rank, SocketLink link) : rank_(rank), link_(std::move(link)) {}

  const std::string& name() const override { return name_; }
  int rank() const override { return rank_; }
  int size() const override { return 2; }
  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view data) override {
    std::vector<std::string> both(2, std::string(data));
    RH_TRY(link_.Send(data));
    RH_ASSIGN(both[1 - rank_], link_.Receive());
    return both;
  }

 private:
  const std::string name_ = "pair";
  const int rank_;
  const SocketLink link_;
};

double MicrosecondsEach(int count, absl::FunctionRef<void()> collective) {
  const absl::Time start = absl::Now();
  for (int i = 0; i < count; ++i) collective();
  return absl::ToDoubleMicroseconds(absl::Now() - start) / count;
}

void Compare(Pair pair) {
  const auto checked = Communicator::Connect(pair, at::kCPU);
  const auto bare = ValueOrThrow(ConnectUcc(pair));
  // The last is one layer of SmolLM2-135M.
  for (const auto& [elements, count] :
       {std::pair(1024, 2000), std::pair(65536, 200), std::pair(3'540'096, 8)}) {
    const at::Tensor tensor = at::zeros({elements});
    std::vector<double> with(kRounds);
    std::vector<double> without(kRounds);
    for (int round = 0; round < kRounds; ++round) {
      with[round] = MicrosecondsEach(
          count, [&] { checked->AllReduce(tensor, Reduction::kSum, "layer.7.grad").Wait(); });
      without[round] = MicrosecondsEach(count, [&] {
        const auto transfer = ValueOrThrow(bare->Start({Operation::kAllReduce, tensor, tensor}));
        ThrowIfError(bare->Poll([&] { return transfer->Test(); }));
      });
    }
    std::ranges::sort(with);
    std::ranges::sort(without);
    if (pair.rank() != 0) continue;
    std::cout << absl::StrFormat(
        "f32[%7d]  checked %8.1f us  bare %8.1f us  ratio %.2f  (medians of %d rounds)\n", elements,
        with[kRounds / 2], without[kRounds / 2], with[kRounds / 2] / without[kRounds / 2], kRounds);
  }
  ThrowIfError(pair.AllGather("done").status());
}

}  // namespace
}  // namespace rankherd

int main() {
  setenv("UCX_TLS", "self,sm", 1);
  rankherd::InitProcess();
  auto [first, second] = rankherd::ValueOrThrow(rankherd::SocketLink::Pair());
  const pid_t child = fork();
  rankherd::Compare(child == 0 ? rankherd::Pair(1, rankherd::SocketLink(std::move(second)))
                               : rankherd::Pair(0, std::move(first)));
  if (child != 0) waitpid(child, nullptr, 0);
}
