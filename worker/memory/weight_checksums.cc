#include "worker/memory/weight_checksums.h"

#include <algorithm>
#include <map>

#include "common/status.h"
#include "rankherd/progress.h"

namespace rankherd {
namespace {

// Segments start at multiples of this many elements, which is a whole word even in bf16.
constexpr int64_t kSegmentAlignment = 4;

}  // namespace

WeightChecksums::WeightChecksums(const Weights& weights) : layout_(weights.layout) {
  const WeightLayout& layout = *layout_;
  // For each block, this maps the start of each tensor in the whole buffer to the tensor.
  std::vector<std::map<int64_t, int>> starts(layout.blocks.size());
  for (const ShardedTensor& tensor : layout.tensors) {
    const Slice& slice = tensor.slice;
    starts[slice.buffer][slice.offset / kSegmentAlignment * kSegmentAlignment] = slice.tensor;
  }
  for (size_t block = 0; block < starts.size(); ++block) {
    if (layout.HeldElements(block) == 0) continue;
    std::map<int64_t, int>& cuts = starts[block];
    const int64_t shard = layout.blocks[block].elements / layout.blocks[block].replicas;
    const int64_t shard_first = shard * layout.ReplicaOf(block, layout.rank);
    const int64_t first = layout.HeldOffset(block);
    const int64_t end = first + layout.HeldElements(block);
    for (const int64_t cut : {shard_first, shard_first + shard, end})
      cuts.try_emplace(cut, std::prev(cuts.upper_bound(cut))->second);
    for (auto cut = cuts.find(first); cut->first < end; ++cut) {
      segments_.push_back({cut->second, cut->first - first, std::next(cut)->first - cut->first,
                           cut->first >= shard_first && cut->first < shard_first + shard});
    }
  }
  sums_ = SumsOf(weights);
}

std::vector<uint64_t> WeightChecksums::SumsOf(const Weights& weights) const {
  if (segments_.empty()) return {};
  std::vector<at::Tensor> sums;
  sums.reserve(segments_.size());
  for (const Segment& segment : segments_) {
    ReportProgress();
    const at::Tensor& buffer = weights.blocks[BlockOf(segment)];
    sums.push_back(buffer.narrow(0, segment.first, segment.elements).view(at::kLong).sum());
  }
  const at::Tensor on_host = at::stack(sums).cpu();
  const int64_t* first = on_host.const_data_ptr<int64_t>();
  return {first, first + sums.size()};
}

absl::Status WeightChecksums::Verify(const Weights& weights) const {
  const std::vector<uint64_t> now = SumsOf(weights);
  const auto changed = std::ranges::mismatch(now, sums_).in1;
  if (changed == now.end()) return absl::OkStatus();
  return WeightsChanged(layout_->tensors[segments_[changed - now.begin()].tensor].name);
}

uint64_t WeightChecksums::OfOwnShard(size_t block) const {
  uint64_t sum = 0;
  for (size_t i = 0; i < segments_.size(); ++i)
    sum += segments_[i].in_own_shard && BlockOf(segments_[i]) == block ? sums_[i] : 0;
  return sum;
}

void WeightChecksums::AddReplicated(bool experts, std::vector<uint64_t>& by_tensor) const {
  for (size_t i = 0; i < segments_.size(); ++i) {
    const size_t block = BlockOf(segments_[i]);
    if (layout_->Divides(block) ||
        (layout_->blocks[block].kind == BlockLayout::Kind::kExperts) != experts)
      continue;
    by_tensor.resize(layout_->tensors.size());
    by_tensor[segments_[i].tensor] += sums_[i];
  }
}

absl::Status WeightsChanged(std::string_view tensor) {
  return ToStatus(Corruption(absl::StrCat(tensor,
                                          " has changed in memory, although no update did"
                                          " that"),
                             "checksum", tensor));
}

void CorruptOneWeight(const Weights& weights) {
  const std::vector<Slice> slices = weights.layout->HeldSlices();
  if (slices.empty()) return;
  const at::Tensor row = ViewOf(weights.blocks, slices[slices.size() / 2])[0];
  const at::Tensor weight = row.narrow(0, row.size(0) / 2, 1);
  weight.add_(weight.abs() + 1);
}

}  // namespace rankherd
