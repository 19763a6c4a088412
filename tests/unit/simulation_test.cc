#include "common/os/process.h"
#include "tests/simulation/cluster.h"
#include "tests/support/testing.h"

namespace rankherd {
namespace {

// RANKHERD_SEED=N replays one seed, and RANKHERD_SEEDS=N runs that many.
TEST(Simulation, EveryJobEndsWithTheRightCulpritAndNoSlotIsBookedTwice) {
  const std::optional<std::string> only = GetEnv("RANKHERD_SEED");
  const int first = std::stoi(only.value_or("0"));
  const int end = only ? first + 1 : std::stoi(GetEnv("RANKHERD_SEEDS").value_or("1000"));
  simulation::Tally tally;
  for (int seed = first; seed < end; ++seed) {
    std::string trace;
    ASSERT_EQ(simulation::Simulate(seed, tally, trace), "") << "RANKHERD_SEED=" << seed << "\n"
                                                            << trace;
  }
  if (end - first < 1000) return;
  for (const char* outcome :
       {"SUCCEEDED", "CANCELLED", "WORKER_CRASHED", "OUT_OF_MEMORY", "ACTOR_EXCEPTION",
        "WORKER_FROZEN", "WORKER_HUNG", "COLLECTIVE_MISMATCH", "NODE_LOST", "NETWORK_FAULT",
        "recovered from WORKER_CRASHED", "recovered from WORKER_FROZEN",
        "recovered from WORKER_HUNG", "recovered from NODE_LOST", "stale epochs refused",
        "restarts under a running job", "connections dropped under a job", "rescues"}) {
    EXPECT_GT(tally[outcome], 10) << outcome << " in " << testing::PrintToString(tally);
  }
}

TEST(Simulation, ASeedReplaysExactly) {
  for (int seed = 0; seed < 20; ++seed) {
    simulation::Tally tally;
    std::array<std::string, 2> traces;
    for (std::string& trace : traces) simulation::Simulate(seed, tally, trace);
    EXPECT_THAT(traces[0], AllOf(HasSubstr("job job0"), traces[1]));
  }
}

}  // namespace
}  // namespace rankherd
