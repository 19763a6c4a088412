// The NCCL back end and the ledger on a stream. NCCL has one rank here, and the guards pretend that
// there are two.
#include "absl/time/clock.h"
#include "collectives/nccl_backend.h"
#include "tests/gpu/fixture.h"
#include "tests/model/rank_of_two.h"

namespace rankherd {
namespace {

class Nccl : public OnSimulatedGpu {
 protected:
  std::unique_ptr<Communicator> Connect() {
    return std::make_unique<Communicator>(LonelyRendezvous(2), gpu_, [&] {
      LonelyRendezvous alone(1);
      return Backends{ValueOrThrow(ConnectNccl(alone, gpu_, /*for_graphs=*/false)),
                      std::make_shared<MirrorBackend>()};
    });
  }

  // Returns all that the allocator will give.
  std::vector<at::Tensor> FillGpu() const {
    std::vector<at::Tensor> all;
    const at::TensorOptions bytes = at::TensorOptions(gpu_).dtype(at::kByte);
    for (const int64_t size : {1 << 30, 20 << 20}) {
      while (Catch([&] { all.push_back(at::empty({size}, bytes)); }).ok()) continue;
    }
    return all;
  }
};

TEST_F(Nccl, TheHostRunsAheadAndTheVitalsTellHowFarTheDeviceIs) {
  const auto communicator = Connect();
  const at::Tensor ones = at::ones({3}, gpu_);
  c10::cuda::device_synchronize();
  Begin(simulated_gpu::kComputeStalls);
  Begin(simulated_gpu::kLinksStall);
  ones.add_(1);
  const auto counts = [] {
    const LaneCell lane = PublishedLane();
    return std::array{lane.started, lane.reached, lane.completed};
  };
  for (int i = 0; i < 3; ++i) communicator->AllReduce(ones, Reduction::kSum, "ahead").Wait();
  EXPECT_THAT(counts(), ElementsAre(4, 1, 1));
  EndGpuFault(simulated_gpu::kComputeStalls);
  while (counts()[1] == 1) absl::SleepFor(absl::Milliseconds(1));
  EXPECT_THAT(counts(), ElementsAre(4, 2, 1));
  EndGpuFault(simulated_gpu::kLinksStall);
  communicator->Settle();
  EXPECT_THAT(counts(), ElementsAre(4, 4, 4));
}

TEST_F(Nccl, AnErrorWhileConnectingIsThrown) {
  Begin(simulated_gpu::kNcclFails, "1");
  EXPECT_THAT(Catch([&] { Connect(); }),
              FailsWith("connect #1 of lonely: ncclCommGetAsyncError failed"));
}

TEST_F(Nccl, AnAsynchronousErrorEndsAWaitAndNamesTheCollective) {
  const auto communicator = Connect();
  Begin(simulated_gpu::kLinksStall);
  communicator->AllReduce(at::ones({3, 2}, gpu_), Reduction::kSum, "layer.7.grad").Wait();
  Begin(simulated_gpu::kNcclFails, "1");
  const v1::Error error = ErrorIn(Catch([&] { communicator->Settle(); })).value_or(v1::Error());
  EXPECT_EQ(error.kind(), v1::Error::DEVICE_ERROR);
  EXPECT_THAT(error.summary(),
              testing::StartsWith("all_reduce #2 of lonely (layer.7.grad): ncclCommGetAsyncError "
                                  "failed on cuda:1: unhandled cuda error"));
  EXPECT_THAT(Catch([&] { communicator->Barrier("next").Wait(); }), FailsWith("layer.7.grad"));
}

TEST_F(Nccl, AHealthyCommunicatorIsAbortedOnlyIfItDoesNotCloseInTime) {
  const int64_t before = GpuCounts().aborted_communicators;
  Connect();
  EXPECT_EQ(GpuCounts().aborted_communicators, before);
  Begin(simulated_gpu::kFinalizeBlocks);
  Connect();
  EXPECT_EQ(GpuCounts().aborted_communicators, before + 1);
}

TEST_F(Nccl, ItHasRoomForAFirstUseWhenTensorsHaveAllThatTheyCanGet) {
  const auto communicator = Connect();
  const at::Tensor ones = at::ones({3}, gpu_);
  const std::vector<at::Tensor> held = FillGpu();
  EXPECT_GT(GpuCounts().reserved_bytes, 0.9 * simulated_gpu::kMemoryBytes);
  communicator->AllReduce(ones, Reduction::kSum, "first use").Wait();
  EXPECT_OK(Catch([&] { communicator->Settle(); }));
}

TEST_F(Nccl, TheAllocatorsCacheIsReleasedWhenNcclNeedsMoreThanItsRoom) {
  std::vector<std::unique_ptr<Communicator>> communicators;
  communicators.push_back(Connect());
  FillGpu();
  EXPECT_OK(Catch([&] {
    while (communicators.size() < 12) communicators.push_back(Connect());
  }));
}

TEST_F(Nccl, TensorsOfGrowingSizesReserveLittleMoreThanTheLargest) {
  int64_t bytes = 0;
  for (int gibibytes = 1; gibibytes <= 10; ++gibibytes)
    bytes = at::empty({int64_t{gibibytes} << 28}, gpu_).nbytes();
  EXPECT_LT(GpuCounts().reserved_bytes, 1.05 * bytes);
}

using NcclDeathTest = Nccl;

// No agent has started this process, so it lacks the variable that allows the overlap.
TEST_F(NcclDeathTest, OverlappingCommunicatorsWithoutALaunchOrderAreAViolation) {
  const auto overlap = [&] {
    ExpectingViolation();
    Begin(simulated_gpu::kLinksStall);
    const std::array communicators = {Connect(), Connect()};
    for (const auto& communicator : communicators) std::ignore = communicator->Barrier("overlap");
  };
  EXPECT_DEATH(overlap(), "kernels of two communicators overlap");
}

}  // namespace
}  // namespace rankherd
