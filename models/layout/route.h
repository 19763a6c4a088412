// Who sends which slice to whom, when weights move from one layout to another.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "models/layout/weight_layout.h"

namespace rankherd {

// The slices of every rank of a partition.
class Holdings {
 public:
  Holdings(const ModelConfig& config, const Partition& partition);

  int ranks() const { return partition_.ranks(); }
  std::vector<Slice> Of(int rank) const;

  // Those of `rank` that it is to send if `receiver` wants them. Each element has one such holder.
  // That is the receiver itself where it can be, and otherwise the holders share the work.
  std::vector<Slice> OfferedBy(int rank, int receiver) const;

 private:
  const WeightLayout& LayoutLike(int rank) const;

  const Partition partition_;
  // Ranks of a stage that lie so far apart have the same whole buffers.
  const int period_;
  // For the first `period_` ranks of each stage.
  std::vector<WeightLayout> layouts_;
};

// One member's side, by peer. Both ends list the same boxes in the same order.
struct Route {
  std::vector<std::vector<Slice>> sends;
  std::vector<std::vector<Slice>> receives;
};

// The first members of the group are the ranks of `source`. `wanted` gives any member's slices in
// the new layout, ordered by tensor.
Route PlanRoute(const Holdings& source, absl::FunctionRef<std::vector<Slice>(int)> wanted,
                int member, int members);

}  // namespace rankherd
