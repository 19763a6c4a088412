// Inspector answers the controller's questions about this machine: which paths it can access, which
// hardware and software it has, and which peers it can reach.
#pragma once

#include <map>

#include "absl/synchronization/mutex.h"
#include "agent/node.h"
#include "common/file.h"

namespace rankherd {

// This class is thread-safe.
class Inspector {
 public:
  explicit Inspector(const Node& node) : node_(node) {}

  // Runs the checks in `request`, and may block up to the request's timeout for each path. A survey
  // request does not probe its peers. It opens a listening socket for other nodes to probe, at the
  // address that a worker would use in a job shared with the first peer.
  wire::Inspection Answer(const wire::Inspect& request);

  // Closes the listening sockets of surveys that have expired. Call this periodically.
  void CloseOldListeners();

 private:
  wire::Inspection::Survey Survey(const std::string& host);

  const Node& node_;
  absl::Mutex mutex_;
  // The sockets that surveys have opened, keyed by the time at which each expires.
  std::multimap<absl::Time, Descriptor> listeners_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
