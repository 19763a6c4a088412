// rankherd-sweeper PREFIX: outlives its agent by a moment, to end all that the agent had started.
//
// An agent ends a dead worker's descendants, and a worker ends its own if the agent dies. This is
// for when the two die together.
#include "common/lineage.h"
#include "common/socket_link.h"

int main(int argc, char** argv) {
  if (argc != 2 || *argv[1] == '\0') return 2;
  const rankherd::SocketLink agent{rankherd::Descriptor(rankherd::kLinkFd)};
  agent.Receive().IgnoreError();  // Nothing is ever sent.
  rankherd::KillLineagesWithPrefix(argv[1]);
}
