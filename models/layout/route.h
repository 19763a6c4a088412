// This file plans resharding: which rank sends which slice to which other rank when weights move
// from one layout to another.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "models/layout/weight_layout.h"

namespace rankherd {

// ShardMap lists the slices of the model that each rank of a partition holds.
class ShardMap {
 public:
  ShardMap(const ModelConfig& config, const Partition& partition);

  int ranks() const { return partition_.ranks(); }
  std::vector<Slice> Of(int rank) const;

  // Returns the slices that `rank` is responsible for sending if `receiver` wants them. Each
  // element has exactly one responsible rank. That rank is the receiver itself if it holds the
  // element. Otherwise different receivers use different holders, to spread the load.
  std::vector<Slice> OfferedBy(int rank, int receiver) const;

 private:
  const WeightLayout& LayoutLike(int rank) const;

  const Partition partition_;
  // Two ranks of a stage that are a multiple of `period_` apart have the same buffers before ZeRO
  // sharding.
  const int period_;
  // The layouts of the first `period_` ranks of each stage.
  std::vector<WeightLayout> layouts_;
};

// A Route lists the slices that one group member sends and receives, indexed by peer. A sender and
// its receiver list the same boxes in the same order.
struct Route {
  std::vector<std::vector<Slice>> sends;
  std::vector<std::vector<Slice>> receives;
};

// Returns the route of `member` in a group of `members` ranks, whose first members are the ranks of
// `source`. `wanted` returns any member's slices in the new layout, sorted by tensor.
Route PlanRoute(const ShardMap& source, absl::FunctionRef<std::vector<Slice>(int)> wanted,
                int member, int members);

}  // namespace rankherd
