#include "worker/parallel/resharder.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/functional/function_ref.h"
#include "common/math.h"
#include "rankherd/progress.h"
#include "worker/memory/device.h"
#include "worker/memory/weights.h"
#include "worker/parallel/digest.h"

namespace rankherd {
namespace {

using SlicesByPeer = std::vector<std::vector<Slice>>;

std::vector<int64_t> CountsOf(const SlicesByPeer& by_peer) {
  std::vector<int64_t> counts(by_peer.size());
  std::ranges::transform(by_peer, counts.begin(), CountElements);
  return counts;
}

int64_t TotalOf(const SlicesByPeer& by_peer) {
  int64_t total = 0;
  for (const int64_t count : CountsOf(by_peer)) total += count;
  return total;
}

// Calls `visit` with each slice and its view in `bucket`, where the slices lie end to end.
void WalkBucket(const at::Tensor& bucket, const SlicesByPeer& by_peer,
                absl::FunctionRef<void(const Slice&, const at::Tensor&)> visit) {
  int64_t offset = 0;
  for (const std::vector<Slice>& slices : by_peer) {
    for (const Slice& slice : slices) {
      const Box& box = slice.box;
      visit(slice, bucket.narrow(0, offset, box.elements()).view({box.rows, box.columns}));
      offset += box.elements();
    }
  }
}

}  // namespace

Resharder::Resharder(ProcessGroup group, Route route, at::TensorOptions options,
                     int64_t bucket_bytes)
    : group_(std::move(group)), route_(std::move(route)), options_(options) {
  const int64_t busiest = std::max(TotalOf(route_.sends), TotalOf(route_.receives)) -
                          CountElements(route_.sends[group_.rank()]);
  const auto bytes = busiest * static_cast<int64_t>(options.dtype().itemsize());
  rounds_ = group_.Agree(DivideUp(bytes, bucket_bytes), Reduction::kMax, "buckets");
}

SlicesByPeer Resharder::InRound(const SlicesByPeer& by_peer, int64_t round) const {
  SlicesByPeer parts(by_peer.size());
  for (int peer = 0; peer < std::ssize(by_peer); ++peer) {
    if (peer == group_.rank()) continue;
    const int64_t total = CountElements(by_peer[peer]);
    parts[peer] =
        ElementRange(by_peer[peer], total * round / rounds_, total * (round + 1) / rounds_);
  }
  return parts;
}

void Resharder::Move(Buffers from, Buffers to, std::string_view label) const {
  const std::vector<Slice>& kept = route_.sends[group_.rank()];
  for (size_t i = 0; i < kept.size(); ++i) {
    ReportProgress();
    ViewOf(to, route_.receives[group_.rank()][i]).copy_(ViewOf(from, kept[i]));
  }
  for (int64_t round = 0; round < rounds_; ++round) {
    ReportProgressOn(options_.device());
    const SlicesByPeer sends = InRound(route_.sends, round);
    const SlicesByPeer receives = InRound(route_.receives, round);
    const at::Tensor outgoing = at::empty({TotalOf(sends)}, options_);
    WalkBucket(outgoing, sends, [&](const Slice& slice, const at::Tensor& place) {
      place.copy_(ViewOf(from, slice));
    });
    WalkBucket(
        group_.AllToAll(outgoing, CountsOf(sends), CountsOf(receives), label), receives,
        [&](const Slice& slice, const at::Tensor& place) { ViewOf(to, slice).copy_(place); });
  }
  group_.Settle();
}

int64_t Resharder::ExpectedDigest(Buffers from) const {
  // Digests are cached, because data-parallel receivers are sent the same slices.
  std::map<std::pair<int, Box>, at::Tensor> known;
  const at::Tensor sent = at::zeros({group_.size()}, options_.dtype(at::kLong));
  for (int peer = 0; peer < group_.size(); ++peer) {
    for (const Slice& slice : route_.sends[peer]) {
      at::Tensor& digest = known[{slice.tensor, slice.box}];
      if (!digest.defined()) digest = DigestOf(from, {&slice, 1}, options_.device());
      sent[peer].add_(digest);
    }
  }
  group_.AllReduce(sent, "digests");
  group_.Settle();
  return sent[group_.rank()].item<int64_t>();
}

}  // namespace rankherd
