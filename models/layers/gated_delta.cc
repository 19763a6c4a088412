// This file describes the gated delta net. Tensor parallelism splits it by key heads.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "batch/work_sizes.h"
#include "common/text.h"
#include "models/layers/layer_kinds.h"
#include "models/layout/block_builder.h"

namespace rankherd {

void LayOut(const GatedDeltaSpec& spec, BlockBuilder& block) {
  const auto split = [&](int64_t size) { return block.Split(size, size / block.ways()); };
  const BlockBuilder::Dimension keys = split(spec.key_heads * spec.key_dim);
  const BlockBuilder::Dimension values = split(spec.value_heads * spec.value_dim);
  const BlockBuilder::Dimension heads = split(spec.value_heads);
  block.Linear(Param::kQkv,
               {{"linear_attn.in_proj_qkv", {keys, keys, values}},
                {"linear_attn.in_proj_z", values},
                {"linear_attn.in_proj_b", heads},
                {"linear_attn.in_proj_a", heads}},
               block.Hidden());
  block.Weight(Param::kConvolution, {{"linear_attn.conv1d", {keys, keys, values}}},
               block.Whole(spec.taps));
  block.Reshape({2 * keys.whole + values.whole, 1, spec.taps});
  block.Stack(Param::kDecay, {{"linear_attn.A_log", heads}, {"linear_attn.dt_bias", heads}},
              /*suffix=*/"", /*matrix_columns=*/{});
  block.Weight(Param::kGatedNorm, {{"linear_attn.norm", block.Whole(spec.value_dim)}});
  block.Linear(Param::kAttentionOutput, {{"linear_attn.out_proj", block.Hidden()}}, values);
}

std::string WhyNotSplit(const GatedDeltaSpec& spec, int tp) {
  if (spec.key_heads % tp == 0) return "";
  return absl::StrCat("does not divide the ", Count(spec.key_heads, "key head"),
                      " of the model's linear attention");
}

// A sequence's state is the inputs that the convolution still needs, and the recurrence's matrices.
LayerCache CacheOf(const GatedDeltaSpec& spec, int tp, int64_t /*page_tokens*/) {
  return {CacheKind::kState,
          {{{1, spec.taps - 1, spec.key_heads / tp * spec.head_width()},
            {spec.value_heads / tp, spec.key_dim, spec.value_dim, CacheTensor::Type::kFloat32}}}};
}

SublayerMemory MemoryOf(const GatedDeltaSpec& spec, const LayerWork& work) {
  const int64_t heads = spec.key_heads / work.mesh.tp;
  const auto width = static_cast<double>(spec.head_width());
  const auto group = static_cast<double>(spec.group());
  const auto key_dim = static_cast<double>(spec.key_dim);
  const auto value_dim = static_cast<double>(spec.value_dim);
  const double each = work.tokens * work.element_bytes * static_cast<double>(heads);
  const double inputs = each * width;
  const double outputs = each * group * value_dim;

  // The recurrence pads each prompt and response to whole chunks, and takes a few heads at a time,
  // in fp32. Its backward pass computes those heads again, and then saves every chunk's state.
  const auto chunk = static_cast<double>(ScanChunkTokens(work.on_gpu));
  const double places =
      std::max(work.tokens * work.mesh.cp,
               chunk * (work.prompts * std::ceil(work.prompt_length / chunk) +
                        work.responses * std::ceil(work.response_length / chunk)));
  const auto at_once = static_cast<double>(
      std::min(DivideUp(heads, work.mesh.cp),
               ScanHeadsAtOnce(work.on_gpu, static_cast<int64_t>(places * width))));
  const double states = 4 * at_once * group * key_dim * value_dim;
  const auto scan = [&](double copies) {
    return 4 * at_once * places * copies * (width + group * (key_dim + value_dim / 2 + chunk));
  };
  const double forward =
      2 * inputs + 2 * outputs + scan(3) + 3 * states * (work.prompts + work.responses);
  return {.kept = inputs + 3 * outputs,
          .forward = forward,
          .backward = inputs + scan(6) + states * (places / chunk + 3 * work.responses),
          .prefill = forward};
}

std::string Describe(const GatedDeltaSpec& spec) {
  return absl::StrCat("gated delta net with ", spec.key_heads, " key heads");
}

}  // namespace rankherd
