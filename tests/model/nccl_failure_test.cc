#include "collectives/communicator.h"
#include "collectives/nccl_backend.h"
#include "tests/model/fixtures.h"
#include "tests/support/simulated_nccl.h"

namespace rankherd {
namespace {

absl::Status NcclBroke() {
  return ToStatus(MakeError(v1::Error::DEVICE_ERROR, "unhandled cuda error"));
}

TEST(NcclFailure, AnErrorWhileConnectingIsReturned) {
  LonelyRendezvous group(2);
  const absl::Status failure = NcclBroke();
  EXPECT_THAT(ConnectNccl(group, NewSimulatedNccl(&failure)), FailsWith("unhandled cuda error"));
}

TEST(NcclFailure, AnAsynchronousErrorEndsAWaitAndNamesTheCollective) {
  LonelyRendezvous group(2);
  absl::Status failure;
  Communicator communicator(group, at::kCPU,
                            ValueOrThrow(ConnectNccl(group, NewSimulatedNccl(&failure))));
  Work work = communicator.AllReduce(at::ones({3, 2}), Reduction::kSum, "layer.7.grad");
  failure = NcclBroke();
  const v1::Error error = ErrorIn(Catch([&] { work.Wait(); })).value_or(v1::Error());
  EXPECT_EQ(error.kind(), v1::Error::DEVICE_ERROR);
  EXPECT_EQ(error.summary(),
            "all_reduce #1 of lonely (layer.7.grad, Float[3, 2]): unhandled cuda error");
}

TEST(NcclFailure, DroppingUnfinishedWorkAbortsItsCommunicator) {
  LonelyRendezvous group(2);
  Communicator communicator(group, at::kCPU, ValueOrThrow(ConnectNccl(group, NewSimulatedNccl())));
  std::ignore = communicator.Barrier("dropped");
  EXPECT_THAT(Catch([&] { communicator.Barrier("next").Wait(); }), FailsWith("aborted"));
}

}  // namespace
}  // namespace rankherd
