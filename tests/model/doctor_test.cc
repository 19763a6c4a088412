#include "tests/support/testing.h"
#include "worker/doctor/doctor_actor.h"

namespace rankherd {
namespace {

TEST(Doctor, ItsTrialStepTellsPrecisionsApart) {
  const wire::StepComparison comparison = CompareStepWithCpu(at::kCPU);
  EXPECT_LT(comparison.fp32_error(), 1e-6);
  EXPECT_GT(comparison.bf16_error(), 1e-3);
  EXPECT_LT(comparison.bf16_error(), 0.025);
}

TEST(Doctor, OnlyAConnectionOverSocketsIsAFallback) {
  EXPECT_FALSE(NcclUsedSockets(
      "NCCL INFO Using network Socket\nNCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM\n"));
  EXPECT_TRUE(NcclUsedSockets("NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0\n"));
}

}  // namespace
}  // namespace rankherd
