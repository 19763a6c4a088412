#include "worker/parallel/block_fetcher.h"

#include <ranges>

#include "runtime/agent_link.h"

namespace rankherd {

BlockFetcher::BlockFetcher(const Weights& weights, const DeviceMesh& mesh, Pass pass)
    : weights_(weights), mesh_(mesh) {
  const WeightLayout& layout = *weights.layout;
  if (!layout.partition.divided) return;
  const auto add = [&](size_t block) {
    if (layout.Divides(block) && (order_.empty() || order_.back() != block))
      order_.push_back(block);
  };
  for (const size_t block : layout.path) {
    if (pass != Pass::kForwardWithoutTower || !layout.blocks[block].in_tower()) add(block);
  }
  if (layout.is_last_stage()) add(layout.unembedding_block());
  for (const size_t block : std::views::reverse(layout.path)) {
    if (pass == Pass::kForwardAndBackward && block != layout.embedding_block &&
        layout.blocks[block].needs_backward())
      add(block);
  }
  buffers_.resize(layout.blocks.size());
  if (!order_.empty()) StartNext();
}

void BlockFetcher::StartNext() {
  const size_t block = order_[next_];
  const BlockLayout& layout = weights_.layout->blocks[block];
  if (buffers_[block].defined()) {
    AllocateStorage(buffers_[block]);
  } else {
    buffers_[block] = at::empty({layout.elements}, weights_.options());
  }
  arrival_ = mesh_.ReplicasOf(layout).StartAllGather(buffers_[block], weights_.blocks[block],
                                                     layout.name + ".weights");
}

BlockParams BlockFetcher::Fetch(size_t block) {
  // Interruption is checked here, because every pass calls this for each block, even a pass that
  // runs no collective.
  if (AgentLink::interrupted()) throw StatusError(absl::AbortedError("the job is recovering"));
  if (!weights_.layout->Divides(block)) return weights_.Block(block);
  if (next_ == 0 || order_[next_ - 1] != block) {
    TORCH_INTERNAL_ASSERT(next_ < order_.size() && order_[next_] == block);
    arrival_.Wait();
    if (next_ > 0) FreeStorage(buffers_[order_[next_ - 1]]);
    ++next_;
    if (next_ < order_.size()) StartNext();
  }
  return weights_.Block(block, buffers_[block]);
}

void BlockFetcher::FetchAll() {
  for (const size_t block : order_) Fetch(block);
}

}  // namespace rankherd
