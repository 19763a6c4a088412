#include "worker/executor/packed_context.h"

#include <cstring>

#include "batch/routing.h"
#include "runtime/exception.h"
#include "worker/layers/rotary.h"
#include "worker/ops/to_tensor.h"

namespace rankherd {
namespace {

// Returns the routing of the share's tokens on the host. Padding has free choices.
at::Tensor RoutingOfShare(const ModelConfig& config, const wire::MicroBatch& batch,
                          const BatchShare& share) {
  const MoeSpec* spec = config.experts();
  const int64_t bytes = RoutingBytesPerToken(config.choices_per_token());
  if (spec == nullptr || std::ssize(batch.routing()) != batch.tokens_size() * bytes)
    throw StatusError(absl::OutOfRangeError("a micro-batch's routing does not fit its tokens"));
  const at::Tensor own =
      at::full({std::ssize(share.tokens), config.choices_per_token()}, -1, at::kShort);
  auto* row = static_cast<char*>(own.data_ptr());
  for (const int token : share.tokens) {
    if (token >= 0) std::memcpy(row, batch.routing().data() + token * bytes, bytes);
    row += bytes;
  }
  if (own.max().item<int64_t>() >= spec->count)
    throw StatusError(absl::OutOfRangeError("a micro-batch's routing names an unknown expert"));
  return own.unflatten(1, {-1, spec->per_token});
}

// A reward model reads finished texts, so each of them gets the LongRoPE factors for its own
// length. A text that needs the long factors is one segment.
Rotation WithLongFactors(const Rotation& with_short, Rope rope, const wire::MicroBatch& batch,
                         const BatchShare& share, const at::Tensor& positions) {
  std::vector<int64_t> lengths;
  for (const int length : batch.segment_lengths()) lengths.insert(lengths.end(), length, length);
  std::vector<int64_t> own;
  own.reserve(share.tokens.size());
  for (const int token : share.tokens) own.push_back(token < 0 ? 0 : lengths[token]);
  const at::Tensor is_long =
      at::tensor(own).gt(rope.short_positions.value_or(0)).view({-1, 1, 1}).to(positions.device());
  rope.frequencies = rope.long_frequencies;
  const Rotation with_long = Rotary(rope, with_short.cos.options()).At(positions);
  return {at::where(is_long, with_long.cos, with_short.cos),
          at::where(is_long, with_long.sin, with_short.sin)};
}

}  // namespace

PackedContext::PackedContext(const Weights& weights, const DeviceMesh& mesh,
                             const wire::MicroBatch& batch, const BatchShare& share)
    : config_(weights.layout->config),
      attention_(share, mesh.context, mesh.device, config_.window()) {
  if (const GatedDeltaSpec* spec = config_.gated_delta())
    recurrence_ =
        std::make_unique<PackedRecurrence>(batch, share, *spec, mesh.context, mesh.device);
  const at::Tensor positions =
      ToIndex(share.batch.positions(), mesh.device).view({batch.coordinates(), -1});
  for (const Rope& rope : config_.ropes)
    rotations_.push_back(Rotary(rope, weights.options()).At(positions));
  if (!CheckSequenceLength(config_, LongestSequenceIn(batch)).ok())
    rotations_[0] = WithLongFactors(rotations_[0], config_.ropes[0], batch, share, positions);
  if (!batch.routing().empty())
    routing_ = RoutingOfShare(config_, batch, share).to(mesh.device, /*non_blocking=*/true);
}

at::Tensor PackedContext::Attend(const BlockLayout& block, const AttentionSpec& spec,
                                 const ProjectedHeads& heads) const {
  return attention_(block.name, heads, spec.window.has_value());
}

at::Tensor PackedContext::Recur(const BlockLayout& block, const DeltaInputs& inputs) const {
  return (*recurrence_)(block.name, inputs);
}

at::Tensor PackedContext::ExpertsToReplay(const BlockLayout& block) const {
  if (!routing_.defined()) return {};
  return routing_.select(1, config_.MoeLayersBefore(block.index)).to(at::kLong);
}

}  // namespace rankherd
