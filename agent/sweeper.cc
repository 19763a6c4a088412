// rankherd-sweeper: outlives its agent by a moment, to end all that the agent had started.
//
// An agent ends a dead worker's descendants, and a worker ends its own if the agent dies. This is
// for when the two die together.
#include <fcntl.h>
#include <unistd.h>

#include <csignal>

#include "common/lineage.h"
#include "common/socket_link.h"

int main() {
  // In any other case its lineage would be inherited, and not one that its parent made for it.
  if (getsid(0) != getpid() || fcntl(rankherd::kLinkFd, F_GETFD) < 0) return 2;
  for (const int signal : {SIGTERM, SIGUSR1}) std::signal(signal, SIG_IGN);  // As its agent may.
  const rankherd::SocketLink agent{rankherd::Descriptor(rankherd::kLinkFd)};
  agent.Receive().IgnoreError();  // Nothing is ever sent.
  rankherd::KillRelatedLineages(rankherd::OwnLineage());
}
