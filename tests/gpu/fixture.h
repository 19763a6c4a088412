// The fixture of the tests that need a simulated GPU, and would prove nothing on a real one.
#pragma once

#include <c10/cuda/CUDAFunctions.h>

#include "tests/support/simulated_gpus.h"
#include "tests/support/testing.h"
#include "worker/memory/device.h"

namespace rankherd {

class OnSimulatedGpu : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_TRUE(GpusAreSimulated()) << "run this under tests/with-simulated-gpus";
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    UseDevice(gpu_.str());
    c10::cuda::device_synchronize();  // From here on, the process has its counts.
  }

  void TearDown() override {
    for (const char* fault : faults_) EndGpuFault(fault);
    c10::cuda::device_synchronize();
    ReleaseFreedMemory(gpu_);
  }

  // The fault ends with the test at the latest.
  void Begin(const char* fault, std::string_view contents = "") {
    BeginGpuFault(faults_.emplace_back(fault), contents);
  }

  // Keeps a violation that a death test expects from failing the whole simulation.
  static void ExpectingViolation() {
    const std::string own = simulated_gpu::PathOf(std::to_string(getpid()));
    fs::create_directory(own);
    setenv("SIMULATED_GPUS_FOLDER", own.c_str(), 1);
  }

  // It is not GPU 0, which is where a thread without a device guard lands.
  const at::Device gpu_ = {at::kCUDA, 1};

 private:
  std::vector<const char*> faults_;
};

}  // namespace rankherd
