// The tiny models that transformers wrote, on each device.
#pragma once

#include <string>
#include <tuple>

#include "rankherd/actor.h"
#include "tests/support/samples.h"
#include "worker/checkpoint/load.h"
#include "worker/model/device.h"
#include "worker/parallel/device_mesh.h"

namespace rankherd {

// By architecture and device.
class TinyModel : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    if (device_name() == "cpu" || at::hasCUDA()) return;
    ASSERT_FALSE(GpuRequired());
    GTEST_SKIP() << "needs a GPU";
  }

  static fs::path folder() { return Fixture(std::get<0>(GetParam())); }
  static const std::string& device_name() { return std::get<1>(GetParam()); }
  static at::TensorOptions Options(at::ScalarType type = at::kFloat) {
    return at::TensorOptions(UseDevice(device_name())).dtype(type);
  }
  static DeviceMesh Alone() { return {.device = Options().device()}; }
  static Weights Load(at::ScalarType type = at::kFloat) {
    return ValueOrThrow(LoadWeights(folder(), Options(type)));
  }
};

inline auto EveryModelAndDevice() {
  return testing::Combine(testing::Values("llama", "qwen2", "qwen3"),
                          testing::Values("cpu", "cuda:0"));
}

inline std::string ModelAndDeviceName(const testing::TestParamInfo<TinyModel::ParamType>& info) {
  return std::get<0>(info.param) + "_" + std::get<1>(info.param).substr(0, 4);
}

// A worker that is its whole gang.
class LoneWorker : public ActorContext {
 protected:
  ~LoneWorker() = default;

  static wire::PolicyConfig PolicyIn(const fs::path& folder) {
    wire::PolicyConfig config;
    config.mutable_model()->set_folder(folder.string());
    config.mutable_model()->set_bf16(true);
    *config.mutable_mesh()->mutable_parallel() = Mesh().ToMessage();
    config.mutable_optimizer()->set_lr(0.01);
    config.mutable_optimizer()->set_grad_clip(1);
    return config;
  }

  int rank() const override { return 0; }
  int gang_size() const override { return 1; }
  Actor* FindColocated(std::string_view /*role*/) override { return nullptr; }
  absl::StatusOr<std::unique_ptr<Rendezvous>> JoinGroup(std::string_view /*name*/) override {
    return absl::NotFoundError("a single rank needs no group");
  }
};

// Rank 0 of a group whose other members, if any, never show up.
class LonelyRendezvous final : public Rendezvous {
 public:
  explicit LonelyRendezvous(int size) : size_(size) {}

  const std::string& name() const override { return name_; }
  int rank() const override { return 0; }
  int size() const override { return size_; }
  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view data) override {
    return std::vector<std::string>(size_, std::string(data));
  }

 private:
  const std::string name_ = "lonely";
  const int size_;
};

}  // namespace rankherd
