#include "common/os/stalled_connections.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <tuple>

#include "absl/strings/numbers.h"
#include "common/file.h"

namespace rankherd {

void ResetStalledConnections() {
  for (const fs::path& entry : FolderEntries("/proc/self/fd")) {
    int number = 0;
    struct stat file = {};
    // Closing a copy of a regular file's descriptor would release the process's locks on the file.
    if (!absl::SimpleAtoi(entry.filename().string(), &number) || fstat(number, &file) != 0 ||
        !S_ISSOCK(file.st_mode))
      continue;
    // The copy stays the same socket, even if its owner closes the number and reuses it.
    const Descriptor copy(fcntl(number, F_DUPFD_CLOEXEC, 0));
    tcp_info state = {};
    socklen_t size = sizeof state;
    if (getsockopt(copy.get(), IPPROTO_TCP, TCP_INFO, &state, &size) == 0 &&
        (state.tcpi_retransmits > 0 || state.tcpi_probes > 1)) {
      // connect() drops the unsent data, and tells the peer at once if it can. shutdown() makes the
      // socket readable, since its owner may not be watching for errors.
      const sockaddr nobody = {.sa_family = AF_UNSPEC, .sa_data = {}};
      std::ignore = connect(copy.get(), &nobody, sizeof nobody);
      shutdown(copy.get(), SHUT_RDWR);
    }
  }
}

}  // namespace rankherd
