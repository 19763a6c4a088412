// SnapshotCatalog lists what the agents of a job hold of its snapshots. See storage/snapshot.h.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "rankherd/wire/control.pb.h"
#include "rankherd/wire/snapshot.pb.h"

namespace rankherd {

struct Snapshot {
  int64_t number = 0;
  wire::FinishedStep step;
  // The shards of each trained role, by rank.
  std::map<std::string, std::vector<wire::StoredShard>> roles;
};

struct SnapshotCatalog {
  // Asks the controller for the job's agents, and asks each of those for its shards. If `lenient`
  // is set, an agent that does not answer counts as having none.
  static absl::StatusOr<SnapshotCatalog> Gather(bool lenient = false);

  // Returns the newest snapshot of which every shard has at least this many copies.
  std::optional<Snapshot> NewestComplete(int copies = 1) const;

  // Has the agents give up all snapshots but these, so that a later driver cannot return to a step
  // that this one has abandoned. If there are none, they free all of their memory.
  absl::Status KeepOnly(const std::vector<int64_t>& numbers) const;

  wire::Whereabouts where;
  // The answer of each agent in `where`.
  std::vector<wire::ShardList> lists;
};

}  // namespace rankherd
