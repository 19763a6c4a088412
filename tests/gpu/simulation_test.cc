// The simulation itself: it must notice each kind of mistake, or the other tests mean nothing.
#include <ATen/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAGuard.h>

#include <thread>

#include "tests/gpu/fixture.h"
#include "worker/ops/gpu/launch.h"
#include "worker/rollout/cuda_graph_cache.h"

namespace rankherd {
namespace {

using Simulation = OnSimulatedGpu;
using SimulationDeathTest = OnSimulatedGpu;

TEST_F(Simulation, LibTorchsOwnChecksRefuseWhatAGpuWould) {
  const at::Tensor x = at::ones({4, 2, 8}, at::TensorOptions(gpu_).dtype(at::kBFloat16));
  EXPECT_THAT(Catch([&] { return x + x.cpu(); }), FailsWith("same device"));
  EXPECT_THAT(Catch([&] { return x[0].to(at::kLong).mm(x[0].t().to(at::kLong)); }),
              FailsWith("not implemented for 'Long'"));
  const at::Tensor wide_bounds = at::arange(2, at::TensorOptions(gpu_)) * 4;
  EXPECT_THAT(Catch([&] {
                at::_flash_attention_forward(x, x, x, wide_bounds, wide_bounds, 4, 4, 0, true,
                                             false);
              }),
              FailsWith("int32"));
}

TEST_F(SimulationDeathTest, AHostReadOfDeviceMemoryIsAViolation) {
  const at::Tensor x = at::ones({4}, gpu_);
  const volatile float* first = x.const_data_ptr<float>();
  EXPECT_DEATH((ExpectingViolation(), std::ignore = +*first), "a host read or write of device");
}

TEST_F(SimulationDeathTest, ASyncDuringCaptureIsAViolation) {
  const auto reads_a_value = [](at::TensorList in) { return in[0] * in[0].sum().item<float>(); };
  EXPECT_DEATH(
      (ExpectingViolation(), CudaGraphCache(gpu_).Run(reads_a_value, {at::ones({4}, gpu_)})),
      "a sync during capture");
}

TEST_F(SimulationDeathTest, ACallFromAThreadWithoutADeviceIsAViolation) {
  EXPECT_DEATH((ExpectingViolation(), std::thread(&cudaDeviceSynchronize).join()),
               "a call on the wrong device");
}

TEST_F(SimulationDeathTest, AnIndexOutOfRangeBreaksTheContext) {
  const auto select = [&] {
    const at::Tensor rows = at::ones({4}, gpu_).index_select(0, at::arange(5, gpu_));
    std::cerr << Catch([&] { rows.cpu(); });
    _exit(1);
  };
  EXPECT_DEATH(select(), "device-side assert");
}

// Padding holds whatever was on the stack, which together with the number before it can be any
// address.
TEST_F(Simulation, AWordOfAKernelThatOnlyLooksLikeADeviceAddressIsLeftAlone) {
  const at::Tensor from = at::rand({3, 8}).to(gpu_);
  const at::Tensor to = at::zeros_like(from);
  gpu::MoveRows kernel = {};
  kernel.moves[0] = {.from = gpu::Input(from), .to = gpu::Output(to), .rows = {}, .end = 3};
  gpu::Array& unused = kernel.moves[1].from;
  unused.start = std::bit_cast<int64_t>(from.const_data_ptr());
  unused.row_stride = unused.start;
  gpu::Launch(kernel, /*blocks=*/3, /*work=*/1);
  EXPECT_TRUE(to.equal(from));
}

TEST_F(SimulationDeathTest, AKernelThatIsGivenTheHostsMemoryIsAViolation) {
  const at::Tensor x = at::ones({3, 8}, gpu_);
  gpu::GluForward kernel = {.gate_up = gpu::Input(x), .out = gpu::Output(x), .is_gelu = false};
  const at::Tensor on_host = x.cpu();
  kernel.gate_up.data = on_host.data_ptr();
  EXPECT_DEATH((ExpectingViolation(), gpu::Launch(kernel, /*blocks=*/3, /*work=*/1)),
               "memory that it does not have");
}

TEST_F(Simulation, ResultsWhoseSizeDependsOnValuesAreRight) {
  const at::Tensor x = at::arange(10, gpu_);
  EXPECT_TRUE((x % 3 == 0).nonzero().flatten().cpu().equal(at::arange(0, 10, 3)));
  EXPECT_TRUE(x.equal(x.clone()));
  EXPECT_FALSE(x.equal(x + 1));
}

TEST_F(Simulation, TheHostRunsAheadAndOnlyEventsOrderStreams) {
  const at::Tensor x = at::zeros({4}, gpu_);
  c10::cuda::device_synchronize();
  Begin(simulated_gpu::kComputeStalls);
  x.add_(1);
  at::cuda::CUDAEvent added;
  added.record();
  const c10::cuda::CUDAStreamGuard other(c10::cuda::getStreamFromPool());
  EXPECT_EQ(x.cpu()[0].item<float>(), 0);
  added.block(other.current_stream());
  EndGpuFault(simulated_gpu::kComputeStalls);
  EXPECT_EQ(x.cpu()[0].item<float>(), 1);
}

TEST_F(Simulation, ItCountsLaunchesSyncsAndReservedMemory) {
  const at::Tensor x = at::ones({8, 8}, gpu_);
  const simulated_gpu::Counts before = GpuCounts();
  EXPECT_EQ((x + x).sum().item<float>(), 128);
  const at::Tensor large = at::empty({int64_t{10} << 30}, x.options().dtype(at::kByte));
  const simulated_gpu::Counts after = GpuCounts();
  EXPECT_EQ(after.launches - before.launches, 2);
  EXPECT_EQ(after.syncs - before.syncs, 1);
  EXPECT_NEAR(after.reserved_bytes - before.reserved_bytes, large.numel(), 32 << 20);
}

TEST_F(Simulation, AGraphIsOneLaunchThatReadsItsBuffersAnew) {
  CudaGraphCache replayer(gpu_);
  int calls = 0;
  const auto function = [&](at::TensorList in) { return ++calls, (in[0] + 1) * 2; };
  replayer.Run(function, {at::ones({4}, gpu_)});
  const at::Tensor input = at::full({4}, 5.0, gpu_);
  const int64_t launches = GpuCounts().launches;
  const at::Tensor result = replayer.Run(function, {input});
  EXPECT_EQ(GpuCounts().launches - launches, 1);
  EXPECT_TRUE(result.cpu().equal(at::full({4}, 12.0)));
  EXPECT_EQ(calls, 2);  // One call warmed it up, and one was captured.
}

}  // namespace
}  // namespace rankherd
