// Answers questions about this machine: which paths it sees, what it has, and whom it can reach.
#pragma once

#include <map>

#include "absl/synchronization/mutex.h"
#include "agent/node.h"
#include "common/file.h"

namespace rankherd {

// Thread-safe.
class Inspector {
 public:
  explicit Inspector(const Node& node) : node_(node) {}

  // May take as long as the request allows. A survey does not try its peers, but listens where a
  // worker would in a job with the first of them.
  wire::Inspection Answer(const wire::Inspect& request);

  // Closes what surveys have opened, once it has served. Call it now and then.
  void CloseOldListeners();

 private:
  wire::Inspection::Survey Survey(const std::string& host);

  const Node& node_;
  absl::Mutex mutex_;
  // By the time at which each is to be closed.
  std::multimap<absl::Time, Descriptor> listeners_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
