// rankherd-sweeper waits for its agent to die, and then kills every process that the agent started.
//
// Normally the agent kills a dead worker's descendants, and a worker kills its own descendants if
// the agent dies. The sweeper covers the case in which both die at once. It also tells the
// controller that the agent is dead, and removes what the killed processes leave in /dev/shm.
#include <fcntl.h>
#include <unistd.h>

#include <csignal>

#include "absl/time/clock.h"
#include "agent/farewell.h"
#include "common/os/lineage.h"
#include "common/os/process.h"
#include "common/os/shared_memory.h"
#include "common/os/socket_link.h"

int main() {
  // The sweeper refuses to run unless an agent started it. Otherwise it would have inherited some
  // other lineage mark, and would kill the processes related to that one.
  if (getsid(0) != getpid() || fcntl(rankherd::kLinkFd, F_GETFD) < 0) return 2;
  // The agent may keep running after these signals while its jobs save, so the sweeper must too.
  std::signal(SIGTERM, SIG_IGN);
  for (const int signal : rankherd::kWarningSignals) std::signal(signal, SIG_IGN);
  const rankherd::SocketLink agent{rankherd::Descriptor(rankherd::kLinkFd)};
  rankherd::wire::Farewell farewell;
  for (auto message = agent.Receive(); message.ok(); message = agent.Receive())
    std::ignore = farewell.ParseFromString(*message);
  rankherd::KillRelatedLineages(rankherd::OwnLineage());
  if (farewell.has_departure()) rankherd::SendFarewell(farewell);
  // A killed process holds its segments until the kernel has freed its memory, which can be slow.
  // The segments may also be another program's, so whoever reads the agent's output must not wait.
  close(STDOUT_FILENO);
  close(STDERR_FILENO);
  const absl::Time deadline = absl::Now() + absl::Seconds(15);
  while (rankherd::RemoveAbandonedFiles() && absl::Now() < deadline)
    absl::SleepFor(absl::Milliseconds(50));
  _exit(0);  // Destructors are skipped, because gRPC's threads may still be running.
}
