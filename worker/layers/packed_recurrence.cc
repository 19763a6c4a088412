#include "worker/layers/packed_recurrence.h"

#include <utility>
#include <vector>

#include "batch/work_sizes.h"
#include "worker/parallel/all_to_all.h"

namespace rankherd {
namespace {

std::vector<ScanSegment> SegmentsOf(const wire::MicroBatch& batch) {
  std::vector<ScanSegment> segments;
  segments.reserve(batch.segment_lengths_size());
  for (int i = 0; i < batch.segment_lengths_size(); ++i)
    segments.push_back({batch.segment_lengths(i), batch.segment_parents(i)});
  return segments;
}

}  // namespace

PackedRecurrence::PackedRecurrence(const wire::MicroBatch& batch, const BatchShare& share,
                                   const GatedDeltaSpec& spec, ProcessGroup context,
                                   at::Device device)
    : context_(std::move(context)),
      scan_(PlanScan(SegmentsOf(batch), share.places, std::ssize(share.tokens) * context_.size(),
                     ScanChunkTokens(device.is_cuda()), spec.taps - 1),
            device) {}

at::Tensor PackedRecurrence::operator()(const std::string& layer, const DeltaInputs& inputs) const {
  const int ranks = context_.size();
  if (ranks == 1) return scan_(inputs);
  const int64_t tokens = inputs.tokens.size(0);
  const auto first_head = [&](int rank) { return inputs.heads() * rank / ranks; };
  std::vector<int64_t> heads(ranks);
  for (int rank = 0; rank < ranks; ++rank) heads[rank] = first_head(rank + 1) - first_head(rank);
  DeltaInputs own = inputs.Heads(first_head(context_.rank()), first_head(context_.rank() + 1));
  // These count the elements of this rank's tokens in each rank's heads, and of each rank's tokens
  // in this rank's heads.
  const auto of_own_tokens = [&](int64_t width) {
    std::vector<int64_t> counts = heads;
    for (int64_t& count : counts) count *= tokens * width;
    return counts;
  };
  const auto of_own_heads = [&](int64_t width) {
    return std::vector(ranks, tokens * heads[context_.rank()] * width);
  };

  std::vector<at::Tensor> parts = inputs.tokens.split_with_sizes(heads, 1);
  for (at::Tensor& part : parts) part = part.flatten();
  const int64_t width = inputs.spec->head_width();
  own.tokens = AllToAll(context_, at::cat(parts), of_own_tokens(width), of_own_heads(width),
                        layer + ".linear_attention.heads")
                   .view({ranks * tokens, own.heads(), width});

  const int64_t values = inputs.spec->group() * inputs.spec->value_dim;
  parts = AllToAll(context_, scan_(own), of_own_heads(values), of_own_tokens(values),
                   layer + ".linear_attention.tokens")
              .split_with_sizes(of_own_tokens(values));
  for (int rank = 0; rank < ranks; ++rank)
    parts[rank] = parts[rank].view({tokens, heads[rank], values});
  return at::cat(parts, 1);
}

}  // namespace rankherd
