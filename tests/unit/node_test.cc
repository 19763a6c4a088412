#include "agent/node.h"

#include "agent/load_monitor.h"
#include "agent/log_store.h"
#include "common/os/process.h"
#include "tests/support/testing.h"

namespace rankherd {
namespace {

TEST(Gpus, VisibleDevicesAreReadAsCudaReadsThem) {
  const std::vector<std::string> installed = {"GPU-aa", "GPU-ab", "GPU-cc"};
  EXPECT_EQ(VisibleGpus(installed, std::nullopt), installed);
  EXPECT_THAT(VisibleGpus(installed, ""), IsEmpty());
  EXPECT_THAT(VisibleGpus(installed, "2,0"), ElementsAre("GPU-cc", "GPU-aa"));
  EXPECT_THAT(VisibleGpus(installed, "0,-1,1"), ElementsAre("GPU-aa"));
  EXPECT_THAT(VisibleGpus(installed, "GPU-c,GPU-a,1"), ElementsAre("GPU-cc"));
  EXPECT_THAT(VisibleGpus({}, "0"), IsEmpty());
  EXPECT_EQ(Gpus::Find("no-such-library.so").visible(), 0);
}

// Of two GPUs, only the second is visible.
class SimulatedGpu : public testing::Test {
 protected:
  SimulatedGpu() {
    Hold(100);
    Set("SIMULATED_GPUS", "2");
    Set("SIMULATED_GPUS_FOLDER", folder_.path());
    Set("CUDA_VISIBLE_DEVICES", "1");
    gpus_ = Gpus::Find((ProgramFolder() / "../lib/simulated-gpu/libnvidia-ml.so.1").c_str());
  }

  ~SimulatedGpu() override {
    for (const auto& [name, value] : replaced_)
      value ? setenv(name, value->c_str(), 1) : unsetenv(name);
  }

  void Set(const char* name, const std::string& value) {
    replaced_.emplace_back(name, GetEnv(name));
    setenv(name, value.c_str(), 1);
  }

  void Hold(int mebibytes) const { folder_.Write("gpu1.used", absl::StrCat(mebibytes)); }

  std::vector<std::string> News(GpuLeakChecker& guard) {
    std::vector<std::string> news;
    guard.ReportChanges(known_, [&](const wire::SlotNews& slot) {
      news.push_back(absl::StrCat(slot.slot(), ": ", slot.set_aside()));
    });
    return news;
  }

  const TemporaryFolder folder_;
  Gpus gpus_;
  std::map<int, std::string> known_;
  std::vector<std::pair<const char*, std::optional<std::string>>> replaced_;
};

TEST_F(SimulatedGpu, ItsLoadIsReported) {
  ASSERT_EQ(gpus_.visible(), 1);
  EXPECT_EQ(gpus_.installed(), 2);
  GpuLeakChecker guard(gpus_, 1);
  wire::Load load = LoadMonitor(gpus_, 1, guard).Latest();
  AddGpu(v1::GpuLoad(load.each_gpu(0)), load);
  AddGpu({}, load);
  EXPECT_EQ(load.node().gpus().name(), "Simulated GPU 1");
  EXPECT_EQ(load.node().gpus().memory_used_bytes(), 200 << 20);
  EXPECT_DOUBLE_EQ(load.node().gpus().utilization(), 0.5);
}

TEST_F(SimulatedGpu, ASlotIsSetAsideUntilItsMemoryIsFree) {
  GpuLeakChecker guard(gpus_, 1, absl::ZeroDuration());
  guard.Occupy(0);
  Hold(3172);
  guard.Recheck();
  EXPECT_THAT(News(guard), IsEmpty());
  guard.Vacate(0);
  guard.Recheck();
  EXPECT_THAT(News(guard), ElementsAre("0: GPU 0 still holds 3.0 GiB after its process has ended"));
  Hold(120);
  guard.Recheck();
  EXPECT_THAT(News(guard), ElementsAre("0: "));
}

TEST_F(SimulatedGpu, MemoryThatWasInUseBeforeOrIsANeighboursIsNotHeldAgainstASlot) {
  GpuLeakChecker guard(gpus_, 2, absl::ZeroDuration());
  Hold(5000);
  guard.Recheck();
  guard.Occupy(0);
  guard.Occupy(1);
  Hold(9000);
  guard.Vacate(0);
  Hold(5000);
  guard.Vacate(1);
  EXPECT_THAT(News(guard), IsEmpty());
}

TEST_F(SimulatedGpu, OneThatStopsAnsweringIsSetAside) {
  GpuLeakChecker guard(gpus_, 1, absl::ZeroDuration());
  guard.Occupy(0);
  Hold(-1);
  guard.Vacate(0);
  EXPECT_THAT(News(guard), ElementsAre(HasSubstr("no longer answers")));
}

TEST(Node, LoadIsReadAsTheKernelWritesIt) {
  const CpuTime time = ParseCpuTime("cpu  10 1 4 80 3 1 1 0 7 0\ncpu0 5 0 2 40 0 0 0 0 0 0\n");
  EXPECT_EQ(time.busy, 17);
  EXPECT_EQ(time.total, 100);
  v1::NodeLoad load;
  ParseMemory("MemTotal:    1000 kB\nMemFree:      100 kB\nMemAvailable:   600 kB\n", load);
  EXPECT_EQ(load.memory_used_bytes(), 400 * 1024);
}

TEST(Node, WorkersShareOnlyTheCoresOfTheContainersQuota) {
  const TemporaryFolder cgroups;
  const int all = CountCores(cgroups.path());
  cgroups.Write("cpu.max", "max 100000\n");
  EXPECT_EQ(CountCores(cgroups.path()), all);
  cgroups.Write("cpu.max", "150000 100000\n");
  EXPECT_EQ(CountCores(cgroups.path()), 1);
}

TEST(Node, TheOldestLogsGoButNeverALiveJobsOrAStrangersFiles) {
  const TemporaryFolder folder;
  LogStore logs(folder.path(), 1000, /*total_bytes=*/250);
  const auto write = [&](const std::string& job, int minutes_ago) {
    wire::Assignment process;
    process.set_job(job);
    process.set_gang("driver");
    LogStore::Writer writer = ValueOrThrow(logs.Open(process));
    writer.Append(std::string(100, 'x'));
    fs::last_write_time(folder.path() / job / "driver-0.log",
                        fs::file_time_type::clock::now() - std::chrono::minutes(minutes_ago));
    return writer;
  };
  write("notes-000000", 5);
  folder.Write("notes-000000/thesis.tex", "");
  const LogStore::Writer live = write("live-000001", 4);
  write("old-000002", 3);
  write("new-000003", 2);
  logs.Prune();
  EXPECT_THAT(FolderEntries(folder.path()),
              ElementsAre(folder.path() / "live-000001", folder.path() / "new-000003",
                          folder.path() / "notes-000000"));
}

TEST(Node, RanksThatShareAGpuPoseAsDifferentHosts) {
  Node node;
  node.host = "127.0.0.1";
  node.slots = node.gpus = 2;
  wire::Launch launch;
  launch.set_use_gpu(true);
  launch.set_slot(1);
  EXPECT_EQ(DeviceFor(node, launch), "cuda:1");
  EXPECT_FALSE(EnvironmentFor(node, node.host, launch).contains("NCCL_HOSTID"));

  node.gpus = 1;
  EXPECT_EQ(DeviceFor(node, launch), "cuda:0");
  const std::string first = EnvironmentFor(node, node.host, launch).at("NCCL_HOSTID");
  launch.set_process(1);
  EXPECT_NE(EnvironmentFor(node, node.host, launch).at("NCCL_HOSTID"), first);
}

}  // namespace
}  // namespace rankherd
