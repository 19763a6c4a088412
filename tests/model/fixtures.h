// The tiny models that transformers wrote, on each device.
#pragma once

#include <array>
#include <string>
#include <tuple>

#include "rankherd/actor.h"
#include "tests/support/host_threads.h"
#include "tests/support/samples.h"
#include "worker/checkpoint/load.h"
#include "worker/memory/device.h"
#include "worker/ops/gpu/launch.h"
#include "worker/parallel/device_mesh.h"

namespace rankherd {

// The second parameter is "cuda:0", "cuda_aten" for a GPU without rankherd's own kernels, "cpu" as
// it is, or the CPU posing as another. Those are "avx512" and "avx2" by another maker than Intel,
// "aten", which has no kernels of its own, and "host", which runs the source of the GPU kernels.
template <class First>
class OnProcessor : public testing::TestWithParam<std::tuple<First, std::string>> {
 protected:
  ~OnProcessor() override { ThisProcessor() = real_; }

  void SetUp() override {
    static constexpr gpu::Launcher kOnHost = {at::kCPU, gpu::RunOnHost};
    if (name() == "aten") ThisProcessor() = {};
    if (name() == "host") ThisProcessor() = {.gpu_kernels = &kOnHost};
    if (name() == "avx2") ThisProcessor() = {&avx2::kKernels, false, /*prefers_own_matmul=*/true};
    if (name() == "avx512") ThisProcessor() = {&avx512::kKernels, false, true};
    if (name().starts_with("avx") && real_.instructions != &avx512::kKernels &&
        real_.instructions != ThisProcessor().instructions) {
      GTEST_SKIP() << "needs " << name();
    }
    if (device_name() == "cpu") return;
    if (!at::hasCUDA()) {
      ASSERT_FALSE(GpuRequired());
      GTEST_SKIP() << "needs a GPU";
    }
    UseDevice(device_name());
    real_ = ThisProcessor();
    ASSERT_NE(real_.gpu_kernels, nullptr) << "a GPU kernel differs from ATen; see the log above";
    if (name() == "cuda_aten") ThisProcessor().gpu_kernels = nullptr;
  }

  static const std::string& device_name() {
    static const std::array<std::string, 2> devices = {"cpu", "cuda:0"};
    return devices[name().starts_with("cuda") ? 1 : 0];
  }
  static at::TensorOptions Options(at::ScalarType type = at::kFloat) {
    return at::TensorOptions(UseDevice(device_name())).dtype(type);
  }

 private:
  static const std::string& name() { return std::get<1>(OnProcessor::GetParam()); }

  Processor real_ = ThisProcessor();
};

// By architecture and processor.
class TinyModel : public OnProcessor<std::string> {
 protected:
  static fs::path folder() { return Fixture(std::get<0>(GetParam())); }
  static DeviceMesh Alone() { return {.device = Options().device()}; }
  static Weights Load(at::ScalarType type = at::kFloat) {
    return ValueOrThrow(LoadWeights(folder(), Options(type)));
  }
};

inline auto EveryModelAndDevice() {
  return testing::Combine(testing::Values("llama", "qwen2", "qwen3"),
                          testing::Values("cpu", "aten", "cuda:0"));
}

inline std::string ModelAndDeviceName(const testing::TestParamInfo<TinyModel::ParamType>& info) {
  return std::get<0>(info.param) + "_" + std::get<1>(info.param).substr(0, 4);
}

// A worker that is its whole gang.
class LoneWorker : public TinyModel, public ActorContext {
 protected:
  static wire::TrainedConfig TinyPolicy() {
    wire::TrainedConfig config;
    config.mutable_model()->set_folder(folder().string());
    config.mutable_model()->set_bf16(true);
    *config.mutable_mesh()->mutable_parallel() = Mesh().ToMessage();
    config.mutable_optimizer()->set_lr(0.01);
    config.mutable_optimizer()->set_grad_clip(1);
    return config;
  }

  const std::string& device() const override { return device_name(); }
  int rank() const override { return 0; }
  int gang_size() const override { return 1; }
  Actor* FindColocated(std::string_view /*role*/) override { return nullptr; }
  absl::StatusOr<std::unique_ptr<Rendezvous>> JoinGroup(std::string_view /*name*/) override {
    return absl::NotFoundError("a single rank needs no group");
  }
};

}  // namespace rankherd
