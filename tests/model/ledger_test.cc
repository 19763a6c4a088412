// One rank of two, whose peer is played by the test.
#include "collectives/communicator.h"
#include "collectives/nccl_backend.h"
#include "common/vitals.h"
#include "tests/support/simulated_nccl.h"
#include "tests/support/testing.h"

namespace rankherd {
namespace {

class LonelyRendezvous final : public Rendezvous {
 public:
  const std::string& name() const override { return name_; }
  int rank() const override { return 0; }
  int size() const override { return 2; }
  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view data) override {
    return std::vector<std::string>(2, std::string(data));
  }

 private:
  const std::string name_ = "lonely";
};

// Completes every all-reduce as if the peer had passed the same, or with `differs`, something else.
class MirrorBackend final : public Backend {
 public:
  absl::StatusOr<std::unique_ptr<Transfer>> Start(const Collective& collective) override {
    struct Done final : Transfer {
      absl::StatusOr<bool> Test() override { return true; }
    };
    ++started;
    collective.output.mul_(differs ? 3 : 2);
    return std::make_unique<Done>();
  }

  std::atomic<int> started = 0;
  bool differs = false;
};

class RankOfTwo : public testing::Test {
 protected:
  std::unique_ptr<Communicator> Connect(bool nccl) {
    return std::make_unique<Communicator>(group_, at::kCPU, [&]() -> absl::StatusOr<Backends> {
      if (!nccl) return Backends{data_, guard_};
      RH_ASSIGN(auto backend, ConnectNccl(group_, NewSimulatedNccl(gpu_)));
      return Backends{std::move(backend), guard_};
    });
  }

  static LaneCell Published() { return Vitals::page().lanes[0].Load(); }

  LonelyRendezvous group_;
  SimulatedGpu gpu_;
  const std::shared_ptr<MirrorBackend> data_ = std::make_shared<MirrorBackend>();
  const std::shared_ptr<MirrorBackend> guard_ = std::make_shared<MirrorBackend>();
};

TEST_F(RankOfTwo, OnTheCpuNoDataMovesUnlessTheRecordsAgree) {
  const auto communicator = Connect(/*nccl=*/false);
  communicator->AllReduce(at::ones({3}), Reduction::kSum, "agreed").Wait();
  guard_->differs = true;
  std::ignore = communicator->AllReduce(at::ones({3}), Reduction::kSum, "disputed");
  guard_->differs = false;
  std::ignore = communicator->AllReduce(at::ones({3}), Reduction::kSum, "behind it");
  EXPECT_EQ(data_->started, 1);
  EXPECT_EQ(Published().unagreed.label.view(), "disputed");
}

TEST_F(RankOfTwo, OnAStreamTheHostRunsAheadAndTheVitalsTellHowFarTheDeviceIs) {
  gpu_.host_runs_ahead = gpu_.compute_stalls = true;
  const auto communicator = Connect(/*nccl=*/true);
  for (int i = 0; i < 3; ++i) communicator->Barrier("ahead").Wait();
  const auto counts = [] {
    return std::array{Published().started, Published().reached, Published().completed};
  };
  EXPECT_THAT(counts(), ElementsAre(4, 1, 1));
  gpu_.compute_stalls = false;
  communicator->Barrier("ahead").Wait();
  EXPECT_THAT(counts(), ElementsAre(5, 2, 1));
}

TEST_F(RankOfTwo, AnErrorWhileConnectingIsThrown) {
  gpu_.async_error = 1;
  EXPECT_THAT(Catch([&] { Connect(/*nccl=*/true); }),
              FailsWith("connect #1 of lonely: ncclCommGetAsyncError failed"));
}

TEST_F(RankOfTwo, AnAsynchronousErrorEndsAWaitAndNamesTheCollective) {
  const auto communicator = Connect(/*nccl=*/true);
  Work work = communicator->AllReduce(at::ones({3, 2}), Reduction::kSum, "layer.7.grad");
  gpu_.async_error = 1;
  const v1::Error error = ErrorIn(Catch([&] { work.Wait(); })).value_or(v1::Error());
  EXPECT_EQ(error.kind(), v1::Error::DEVICE_ERROR);
  EXPECT_EQ(
      error.summary(),
      "all_reduce #2 of lonely (layer.7.grad): ncclCommGetAsyncError failed on cuda:0: simulated");
  EXPECT_THAT(Catch([&] { communicator->Settle(); }), FailsWith("layer.7.grad"));
}

}  // namespace
}  // namespace rankherd
