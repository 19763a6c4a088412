// simulated-nodes CONTROLLER NODES SLOTS: a cluster of any size, until it is killed. Each worker
// hosts a policy, a reference and a rollout actor.
#include <vector>

#include "absl/time/clock.h"
#include "common/os/process.h"
#include "common/rpc/token.h"
#include "runtime/exception.h"
#include "runtime/init.h"
#include "tests/support/simulated_node.h"

int main(int argc, char** argv) {
  using namespace rankherd;
  if (argc != 4) return 2;
  InitProcess();
  RaiseOpenFileLimit();
  SimulatedCluster cluster = {.token = ValueOrThrow(LoadToken()),
                              .slots = std::stoi(argv[3]),
                              .roles = {"policy", "reference", "rollout"}};
  std::vector<SimulatedNode*> nodes(std::stoi(argv[2]));
  for (int index = 0; index < std::ssize(nodes); ++index)
    (nodes[index] = new SimulatedNode(index, cluster))->Connect(argv[1]);
  while (true) {
    for (SimulatedNode* node : nodes) node->Beat();
    absl::SleepFor(absl::Milliseconds(250));
  }
}
