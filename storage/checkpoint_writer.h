// This file writes one rank's file of a checkpoint from that rank's shard of a snapshot. The
// data-parallel replicas therefore share the writing evenly, and each element is written only once.
#pragma once

#include <functional>

#include "rankherd/stored/checkpoint.pb.h"
#include "storage/snapshot.h"

namespace rankherd {

// Returns the path of the file of `rank`. `prefix` tells the files of several roles apart.
fs::path RankFileIn(const fs::path& folder, std::string_view prefix, int rank);

// Writes the file, and calls `advanced` with the size of each piece that it has written. If a
// tensor is not finite, returns OUT_OF_RANGE with that tensor's name. This does not call
// ReportProgress(), so it may run in the background.
absl::StatusOr<stored::CheckpointFile> WriteRankFile(const ShardLayout& layout,
                                                     const ShardReader& read, const fs::path& path,
                                                     const std::function<void(int64_t)>& advanced);

// Works like WriteRankFile(), with a copy of `shard` whose checksums are all right.
absl::StatusOr<stored::CheckpointFile> WriteStoredShard(const ModelConfig& config,
                                                        const wire::StoredShard& shard,
                                                        const fs::path& folder);

}  // namespace rankherd
