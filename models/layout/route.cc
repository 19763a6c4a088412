#include "models/layout/route.h"

#include <algorithm>
#include <numeric>

namespace rankherd {
namespace {

enum class End : uint8_t { kSender, kReceiver };

// Returns the intersections of the offered and wanted slices. Their buffer offsets are the sender's
// or the receiver's, as `end` says.
std::vector<Slice> Overlaps(const std::vector<Slice>& offered, const std::vector<Slice>& wanted,
                            End end) {
  std::vector<Slice> overlaps;
  for (const Slice& offer : offered) {
    for (const Slice& request :
         std::ranges::equal_range(wanted, offer.tensor, {}, &Slice::tensor)) {
      const Box common = Intersection(offer.box, request.box);
      if (common.elements() > 0)
        overlaps.push_back((end == End::kSender ? offer : request).Narrowed(common));
    }
  }
  return overlaps;
}

}  // namespace

ShardMap::ShardMap(const ModelConfig& config, const Partition& partition)
    : partition_(partition), period_(std::lcm(partition.tp, partition.expert_ways())) {
  for (int first = 0; first < ranks(); first += partition.stage_ranks()) {
    for (int index = 0; index < period_; ++index)
      layouts_.emplace_back(config, partition, first + index);
  }
}

const WeightLayout& ShardMap::LayoutLike(int rank) const {
  return layouts_[rank / partition_.stage_ranks() * period_ + rank % period_];
}

std::vector<Slice> ShardMap::Of(int rank) const { return LayoutLike(rank).SlicesOf(rank); }

std::vector<Slice> ShardMap::OfferedBy(int rank, int receiver) const {
  const WeightLayout& layout = LayoutLike(rank);
  const auto is_near = [&](int ways) {
    return rank % partition_.stage_ranks() / ways == receiver % partition_.stage_ranks() / ways;
  };
  if (!partition_.divided && !is_near(partition_.tp) && !is_near(partition_.expert_ways()))
    return {};
  std::vector<Slice> slices = Of(rank);
  std::erase_if(slices, [&](const Slice& slice) {
    const int copies = layout.tensors[slice.tensor].copies;
    return layout.IsTiedCopy(slice.buffer) || rank % copies != receiver % copies ||
           (!layout.Divides(slice.buffer) && !is_near(layout.blocks[slice.buffer].ways));
  });
  return slices;
}

Route PlanRoute(const ShardMap& source, absl::FunctionRef<std::vector<Slice>(int)> wanted,
                int member, int members) {
  Route route;
  route.sends.resize(members);
  route.receives.resize(members);
  const std::vector<Slice> own_requests = wanted(member);
  for (int peer = 0; peer < members; ++peer) {
    if (member < source.ranks())
      route.sends[peer] = Overlaps(source.OfferedBy(member, peer), wanted(peer), End::kSender);
    if (peer < source.ranks() && !own_requests.empty())
      route.receives[peer] = Overlaps(source.OfferedBy(peer, member), own_requests, End::kReceiver);
  }
  return route;
}

}  // namespace rankherd
