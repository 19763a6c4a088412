// The controller's core with a disk, to which it can be thrown back.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "controller/core/core.h"
#include "controller/core/records.h"

namespace rankherd::simulation {

inline void Require(bool holds, std::string_view what) {
  if (!holds) throw std::logic_error(std::string(what));
}

class Controller {
 public:
  const ClusterState& state() const { return state_; }

  void Feed(const Event& event, absl::Time now);
  // Stores what has changed, and returns the commands that have waited for that.
  Commands Commit();
  // All since the last commit is lost.
  void Restart(absl::Time now);

  // After a commit: that no change was missed, and that no secret was stored.
  void CheckDisk() const;

 private:
  ClusterState state_;
  Records disk_;
  Commands held_;
};

}  // namespace rankherd::simulation
