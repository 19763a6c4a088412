#include "agent/node.h"

#include "agent/gpus.h"
#include "tests/support/testing.h"

namespace rankherd {
namespace {

TEST(Gpus, VisibleDevicesAreCountedAsCudaCountsThem) {
  EXPECT_EQ(CountVisibleGpus(8, std::nullopt), 8);
  EXPECT_EQ(CountVisibleGpus(8, ""), 0);
  EXPECT_EQ(CountVisibleGpus(8, "6,7"), 2);
  EXPECT_EQ(CountVisibleGpus(8, "0,2,-1,1"), 2);
  EXPECT_EQ(CountVisibleGpus(8, "GPU-8932f937"), 1);
  EXPECT_EQ(CountVisibleGpus(0, "0"), 0);
}

TEST(Node, RanksThatShareAGpuPoseAsDifferentHosts) {
  Node node;
  node.host = "127.0.0.1";
  node.slots = node.gpus = 2;
  wire::Launch launch;
  launch.set_use_gpu(true);
  launch.set_slot(1);
  EXPECT_EQ(DeviceFor(node, launch), "cuda:1");
  EXPECT_FALSE(EnvironmentFor(node, launch).contains("NCCL_HOSTID"));

  node.gpus = 1;
  EXPECT_EQ(DeviceFor(node, launch), "cuda:0");
  const std::string first = EnvironmentFor(node, launch).at("NCCL_HOSTID");
  launch.set_process(1);
  EXPECT_NE(EnvironmentFor(node, launch).at("NCCL_HOSTID"), first);
}

}  // namespace
}  // namespace rankherd
