#include "tests/model/rank_of_two.h"

namespace rankherd {
namespace {

TEST(Ledger, OnTheCpuNoDataMovesUnlessTheRecordsAgree) {
  const auto data = std::make_shared<MirrorBackend>();
  const auto guard = std::make_shared<MirrorBackend>();
  Communicator communicator(LonelyRendezvous(2), at::kCPU,
                            [&]() -> absl::StatusOr<Backends> { return Backends{data, guard}; });
  communicator.AllReduce(at::ones({3}), Reduction::kSum, "agreed").Wait();
  guard->differs = true;
  std::ignore = communicator.AllReduce(at::ones({3}), Reduction::kSum, "disputed");
  guard->differs = false;
  std::ignore = communicator.AllReduce(at::ones({3}), Reduction::kSum, "behind it");
  EXPECT_EQ(data->started, 1);
  EXPECT_EQ(PublishedLane().unagreed.label.view(), "disputed");
}

}  // namespace
}  // namespace rankherd
