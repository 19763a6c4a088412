#include "common/os/process.h"
#include "tests/cluster/harness.h"
#include "tests/support/testing.h"

namespace rankherd {
namespace {

Job* this_job = nullptr;

}  // namespace

Job& ThisJob() { return *this_job; }

const Gang& Trio() {
  static const auto* const gang =
      new Gang(ValueOrThrow(ThisJob().Spawn({.name = "trio", .program = "test-worker"})));
  return *gang;
}

std::vector<GroupMember> TrioRanks(int count) {
  std::vector<GroupMember> members(count, {.gang = Trio().name()});
  for (int rank = 0; rank < count; ++rank) members[rank].rank = rank;
  return members;
}

}  // namespace rankherd

int main(int argc, char** argv) {
  const bool is_driver = rankherd::GetEnv("RANKHERD_JOB").has_value();
  GTEST_FLAG_SET(filter, "-InDriver*:InMesh*:InCrash*");
  testing::InitGoogleMock(&argc, argv);
  if (!is_driver) {
    setenv("RANKHERD_TOKEN", "a-token-for-tests", 1);
    return RUN_ALL_TESTS();
  }
  return rankherd::RunDriver([](rankherd::Job& job) {
    rankherd::this_job = &job;
    return rankherd::RunScenario(job.argument());
  });
}
