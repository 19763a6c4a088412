#include "worker/parallel/block_fetcher.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/agent_link.h"

namespace rankherd {

BlockFetcher::BlockFetcher(const Weights& weights, Group replicas, Pass pass)
    : weights_(weights), replicas_(std::move(replicas)), buffers_(weights.blocks.size()) {
  const WeightLayout& layout = *weights.layout;
  if (!layout.partition.divided) return;
  order_.resize(layout.blocks.size());
  std::iota(order_.begin(), order_.end(), 0);
  order_.push_back(layout.unembedding_block());
  if (pass == Pass::kForwardAndBackward) {
    for (size_t block = layout.head_block(); block >= 1; --block) order_.push_back(block);
  }
  order_.erase(std::ranges::unique(order_).begin(), order_.end());
  StartNext();
}

void BlockFetcher::StartNext() {
  const size_t block = order_[next_];
  const BlockLayout& layout = weights_.layout->blocks[block];
  if (buffers_[block].defined()) {
    GiveMemoryTo(buffers_[block]);
  } else {
    buffers_[block] = at::empty({layout.elements}, weights_.options());
  }
  arrival_ =
      replicas_.StartAllGather(buffers_[block], weights_.blocks[block], layout.name + ".weights");
}

BlockParams BlockFetcher::Fetch(size_t block) {
  // Every pass comes by here for each block, also one that makes no collective.
  if (AgentLink::interrupted()) throw StatusError(absl::AbortedError("the job is recovering"));
  if (order_.empty()) return weights_.Block(block);
  if (next_ == 0 || order_[next_ - 1] != block) {
    TORCH_INTERNAL_ASSERT(next_ < order_.size() && order_[next_] == block);
    arrival_.Wait();
    if (next_ > 0) FreeMemoryOf(buffers_[order_[next_ - 1]]);
    ++next_;
    if (next_ < order_.size()) StartNext();
  }
  return {weights_.layout->blocks[block], buffers_[block]};
}

void BlockFetcher::FetchAll() {
  for (const size_t block : order_) Fetch(block);
}

}  // namespace rankherd
