// What an agent gathers, and what a process gives it.
#include <unistd.h>

#include <csignal>
#include <thread>

#include "agent/log_store.h"
#include "agent/reachability.h"
#include "agent/vitals_reader.h"
#include "common/os/kernel_view.h"
#include "common/os/oom_watch.h"
#include "common/rpc/rpc.h"
#include "rankherd/progress.h"
#include "runtime/stack.h"
#include "runtime/vitals.h"
#include "tests/support/testing.h"

namespace rankherd {

// With external linkage, so that the symbolizer finds the name.
[[gnu::noinline]] void ThrowFromHere(const char* message) { throw std::runtime_error(message); }

namespace {

v1::Error ErrorOfThrowing(const char* message) {
  return ErrorIn(Catch([&] { ThrowFromHere(message); })).value_or(v1::Error());
}

const google::protobuf::Value& EvidenceOf(const v1::Error& error, const std::string& name) {
  return error.evidence().fields().at(name);
}

TEST(Exceptions, HaveTheStackOfTheirThrow) {
  InstallStackHandlers();
  const v1::Error error = ErrorOfThrowing("no");
  EXPECT_EQ(error.kind(), v1::Error::ACTOR_EXCEPTION);
  EXPECT_THAT(EvidenceOf(error, "stack").string_value(), HasSubstr("rankherd::ThrowFromHere()\n"));
}

// In the words of c10/cuda/CUDACachingAllocator.cpp.
TEST(Exceptions, OfTheCudaAllocatorGiveTheirFigures) {
  SetDevicePeakProbe([] { return int64_t{77} << 30; });
  const v1::Error error = ErrorOfThrowing(
      "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of 79.11 GiB of "
      "which 8.50 MiB is free. "
      "Of the allocated memory 76.50 GiB is allocated by PyTorch, and 1.20 GiB is reserved by "
      "PyTorch but unallocated.");
  SetDevicePeakProbe(nullptr);
  EXPECT_EQ(error.kind(), v1::Error::OUT_OF_MEMORY);
  EXPECT_EQ(error.summary(),
            "could not allocate 20.0 MiB of GPU memory, with 76.5 GiB held (peak 77.0 GiB)");
  EXPECT_EQ(EvidenceOf(error, "asked_bytes").number_value(), 20 << 20);
}

TEST(Exceptions, OfCudaGiveTheirCallAndCode) {
  const v1::Error error = ErrorOfThrowing(
      "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx( handle, opa)`\nmore");
  EXPECT_EQ(error.kind(), v1::Error::DEVICE_ERROR);
  EXPECT_EQ(EvidenceOf(error, "code").string_value(), "CUBLAS_STATUS_EXECUTION_FAILED");
  EXPECT_EQ(EvidenceOf(error, "call").string_value(), "cublasGemmEx");
  EXPECT_EQ(ErrorOfThrowing("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR").kind(),
            v1::Error::DEVICE_ERROR);
  EXPECT_EQ(ErrorOfThrowing("CUDA error: out of memory").kind(), v1::Error::OUT_OF_MEMORY);
  EXPECT_EQ(ErrorOfThrowing("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate()`")
                .kind(),
            v1::Error::OUT_OF_MEMORY);
}

TEST(KernelView, ReadsAStatLineWhateverTheProgramIsCalled) {
  std::string line = "7 (a) b (c) T 1 7 7 0 -1 4194564";
  for (int field = 10; field <= 52; ++field)
    absl::StrAppend(&line, " ", field == 52 ? SIGSEGV : field);
  const KernelState state = ParseProcessStat(line + "\n");
  EXPECT_EQ(state.state, 'T');
  EXPECT_EQ(state.resident_bytes, 24 * sysconf(_SC_PAGESIZE));
  EXPECT_EQ(state.exit_status, SIGSEGV);
  EXPECT_EQ(state.threads, 20);
  EXPECT_EQ(ParseProcessStat("").state, '?');
  EXPECT_EQ(KernelView(getpid()).Describe(), "R (running)");
}

TEST(OomWatch, FindsTheKillCounterOfEitherVersionAndSeesOnlyRecentKills) {
  const TemporaryFolder root;
  for (const char* folder : {"memory/job", "slice/job"})
    ASSERT_OK(MakeFolders(root.path() / folder));
  const fs::path old_style =
      root.Write("memory/job/memory.oom_control", "oom_kill_disable 0\noom_kill 0\n");
  const fs::path counter = root.Write("slice/memory.events", "oom 5\noom_kill 2\n");
  EXPECT_EQ(FindOomCounter(root.Write("one", "5:cpu:/x\n4:memory:/job\n0::/\n"), root.path()),
            old_style);
  EXPECT_EQ(FindOomCounter(root.Write("two", "0::/slice/job\n"), root.path()), counter);
  EXPECT_FALSE(OomWatch(FindOomCounter(root.Write("none", "0::/other\n"), root.path())).HasRisen());

  OomWatch watch(counter);
  EXPECT_FALSE(watch.HasRisen());
  root.Write("slice/memory.events", "oom 6\noom_kill 3\n");
  watch.Update(absl::FromUnixSeconds(10));
  EXPECT_TRUE(watch.HasRisen());
  watch.Update(absl::FromUnixSeconds(11));
  EXPECT_FALSE(watch.HasRisen());
}

TEST(LogStore, KeepsTheNewestOutputWithinItsCapAndSaysWhereItStarts) {
  for (int seed = 0; seed < 30; ++seed) {
    Dice dice(seed);
    const TemporaryFolder folder;
    const int cap = 2 * dice.Roll(1, 300);
    LogStore store(folder.path(), cap, /*total_bytes=*/cap);
    wire::Assignment process;
    process.set_job("job");
    LogStore::Writer writer = ValueOrThrow(store.Open(process));
    std::string written;
    for (int line = dice.Roll(1, 40); line > 0; --line) {
      const std::string text = absl::StrCat(std::string(dice.Roll(0, 200), 'x'), line, "\n");
      writer.Append(text);
      written += text;
    }
    wire::AgentCommand::ReadLog request;
    request.set_job("job");
    std::string read;
    for (wire::LogChunk chunk; chunk = store.Read(request), !chunk.data().empty();
         read += chunk.data()) {
      ASSERT_EQ(chunk.data(), written.substr(chunk.offset(), chunk.data().size()));
      request.set_offset(chunk.offset() + std::ssize(chunk.data()));
    }
    EXPECT_TRUE(written.ends_with(read) && written.ends_with(writer.Tail()) &&
                !writer.Tail().empty());
    EXPECT_LE(read.size(), cap);
    EXPECT_GE(read.size(), std::min<size_t>(written.size(), cap / 2));
  }
}

TEST(Reachability, TellsAnOpenPortFromAClosedOne) {
  wire::Worker::Service service;
  RpcServer server = ValueOrThrow(
      StartRpcServer({.address = {.host = "127.0.0.1"}, .max_connections = 8}, service));
  wire::Examine request;
  request.add_peers()->set_address(server.address.ToString());
  EXPECT_THAT(FindUnreachable(request.peers()), IsEmpty());
  server.server.reset();
  EXPECT_EQ(FindUnreachable(request.peers()).at(0).cause(), "Connection refused");
  EXPECT_EQ(DescribeAdapters("127.0.0.1").at(0), "lo (127.0.0.1): up");
}

class VitalsOverTime : public testing::Test {
 protected:
  wire::Vitals After(int quarter_seconds, bool beating, char state = 'S') {
    wire::Vitals vitals;
    for (int i = 0; i < quarter_seconds; ++i) {
      if (beating) ++page_->heartbeats;
      vitals = reader_.Read({.state = state}, now_ += absl::Milliseconds(250));
    }
    return vitals;
  }

  const std::shared_ptr<VitalsPage> page_ = std::make_shared<VitalsPage>();
  absl::Time now_;
  VitalsReader reader_{page_, now_};
};

TEST_F(VitalsOverTime, AliveAndAdvancingAreSeparateFacts) {
  EXPECT_EQ(After(8, true).still_ms(), 2000);
  ++page_->progress;
  EXPECT_EQ(After(1, true).still_ms(), 0);
  const wire::Vitals stopped = After(40, false, 'T');
  EXPECT_EQ(stopped.still_ms(), 0);
  EXPECT_EQ(stopped.silent_ms(), 10000);
  EXPECT_EQ(stopped.stopped_ms(), 9750);
  EXPECT_EQ(After(1, true).silent_ms(), 0);
}

TEST_F(VitalsOverTime, TheAgentsOwnAbsenceHardlyCounts) {
  After(1, true);
  now_ += absl::Hours(1);
  EXPECT_EQ(After(1, false).silent_ms(), 500);
}

TEST_F(VitalsOverTime, APageOfRubbishStillGivesAValidMessage) {
  Dice dice(1);
  for (char& byte : std::span(reinterpret_cast<char*>(page_.get()), sizeof(VitalsPage)))
    byte = static_cast<char>(dice.Roll(0, 255));
  wire::ProcessFindings findings;
  *findings.mutable_vitals() = After(1, true);
  reader_.AddRing(findings);
  EXPECT_TRUE(wire::ProcessFindings().ParseFromString(findings.SerializeAsString()));
  EXPECT_EQ(findings.ring_size(), VitalsPage::kRingSize);
}

TEST(DeclaredWaits, TheInnermostOfTheMainThreadCounts) {
  const auto declared = [] {
    return std::string(Vitals::page().activity.Load().declared.what.view());
  };
  {
    const DeclaredWait outer(DeclaredWait::Limit::kStartup, "starting");
    {
      const DeclaredWait inner(absl::Seconds(1), "reading");
      EXPECT_EQ(declared(), "reading");
    }
    std::jthread([&] {
      const DeclaredWait elsewhere(DeclaredWait::Limit::kIo, "saving");
      EXPECT_EQ(declared(), "starting");
    }).join();
  }
  EXPECT_EQ(declared(), "");
}

}  // namespace
}  // namespace rankherd
