// rankherd-sweeper: outlives its agent by a moment, to end all that the agent had started.
//
// An agent ends a dead worker's descendants, and a worker ends its own if the agent dies. This is
// for when the two die together. It also tells the controller that the agent is dead.
#include <fcntl.h>
#include <unistd.h>

#include <csignal>

#include "agent/farewell.h"
#include "common/os/lineage.h"
#include "common/os/process.h"
#include "common/os/socket_link.h"

int main() {
  // In any other case its lineage would be inherited, and not one that its parent made for it.
  if (getsid(0) != getpid() || fcntl(rankherd::kLinkFd, F_GETFD) < 0) return 2;
  // Its agent may outlast these.
  std::signal(SIGTERM, SIG_IGN);
  for (const int signal : rankherd::kWarningSignals) std::signal(signal, SIG_IGN);
  const rankherd::SocketLink agent{rankherd::Descriptor(rankherd::kLinkFd)};
  rankherd::wire::Farewell farewell;
  for (auto message = agent.Receive(); message.ok(); message = agent.Receive())
    std::ignore = farewell.ParseFromString(*message);
  rankherd::KillRelatedLineages(rankherd::OwnLineage());
  if (farewell.has_departure()) rankherd::BidFarewell(farewell);
  _exit(0);  // The threads of gRPC may still be running.
}
