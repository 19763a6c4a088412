// This file describes softmax attention. Tensor parallelism splits it by heads.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "models/layers/layer_kinds.h"
#include "models/layout/block_builder.h"

namespace rankherd {

void LayOut(const AttentionSpec& spec, BlockBuilder& block) {
  using Dimension = BlockBuilder::Dimension;
  const int tp = block.ways();
  const auto of_heads = [&](int64_t width) {
    return block.Split(spec.heads * width, spec.LocalHeads(tp) * width);
  };
  const Dimension heads = of_heads(spec.head_dim);
  // In a gated layer, each head's query is followed by its gate.
  const Dimension queries = of_heads((spec.gated ? 2 : 1) * spec.head_dim);
  const Dimension keys =
      block.Split(spec.kv_heads * spec.head_dim, spec.LocalKvHeads(tp) * spec.head_dim,
                  static_cast<int>(spec.LocalKvHeads(tp) * tp / spec.kv_heads));

  std::vector<BlockBuilder::Module> qkv = {
      {"self_attn.q_proj", queries}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}};
  if (spec.fused) qkv = {{"self_attn.qkv_proj", {queries, keys, keys}}};
  block.Linear(Param::kQkv, Param::kQkvBias, spec.qkv_bias, qkv, block.Hidden());
  if (spec.qk_norm != AttentionSpec::QkNorm::kNone) {
    const bool is_split = spec.qk_norm == AttentionSpec::QkNorm::kAllHeads;
    const Dimension one_head = block.Whole(spec.head_dim);
    block.Weight(Param::kQueryNorm, {{"self_attn.q_norm", is_split ? heads : one_head}});
    block.Weight(Param::kKeyNorm, {{"self_attn.k_norm", is_split ? keys : one_head}});
  }
  block.Linear(Param::kAttentionOutput, Param::kAttentionOutputBias, spec.output_bias,
               {{"self_attn.o_proj", block.Hidden()}}, heads);
}

std::string WhyNotSplit(const AttentionSpec& spec, int tp) {
  if (spec.heads % tp != 0)
    return absl::StrCat("does not divide the model's ", Count(spec.heads, "query head"));
  if (spec.kv_heads % tp == 0 || tp % spec.kv_heads == 0) return "";
  return absl::StrCat("neither divides the model's ", spec.kv_heads,
                      " KV heads nor is a multiple of them");
}

LayerCache CacheOf(const AttentionSpec& spec, int tp, int64_t page_tokens) {
  const CacheTensor page = {spec.LocalKvHeads(tp), page_tokens, spec.head_dim};
  return {spec.window ? CacheKind::kWindow : CacheKind::kFull, {page, page}};
}

SublayerMemory MemoryOf(const AttentionSpec& spec, const LayerWork& work) {
  const Mesh& mesh = work.mesh;
  const double bytes = work.element_bytes;
  const auto queries = static_cast<double>(spec.LocalHeads(mesh.tp) * spec.head_dim);
  const auto keys = static_cast<double>(spec.LocalKvHeads(mesh.tp) * spec.head_dim);
  // Attention saves its inputs and its output. A QK norm saves its input too, which is in fp32 and
  // kept twice if the norm spans all heads.
  double kept = bytes * (2 * queries + 2 * keys + (spec.gated ? 2 * queries : 0));
  if (spec.qk_norm == AttentionSpec::QkNorm::kEachHead) kept += bytes * (queries + 2 * keys);
  if (spec.qk_norm == AttentionSpec::QkNorm::kAllHeads) kept += 8 * (queries + keys);

  // It holds the keys and values of all context-parallel ranks.
  const auto working = [&](double bytes_each) {
    return work.tokens * (mesh.cp * 2 * keys * bytes_each + 20 * queries);
  };
  SublayerMemory memory = {.kept = work.tokens * kept,
                           .forward = working(2 * bytes),
                           .backward = working(16),
                           .prefill = work.tokens * (kept + bytes * (queries + 2 * keys))};
  // FlashAttention's backward sums the queries' gradient in fp32, in a buffer that has 128 extra
  // rows for each segment and heads rounded up to 32 elements.
  if (work.on_gpu && bytes == 2) {
    const int64_t row = spec.LocalHeads(mesh.tp) * (RoundUp(spec.head_dim, 32) + 1);
    memory.backward += 4 * 128 * work.segments * static_cast<double>(row);
  }
  // If a sequence exceeds the window, each response gets its own copy of the keys before it.
  if (spec.window && work.prompt_length + work.response_length > *spec.window + 1.0) {
    const double copied = work.responses * std::min<int>(mesh.cp, 2) *
                          std::min(static_cast<double>(*spec.window - 1), work.prompt_length);
    memory.forward += copied * bytes * 2 * keys;
    memory.backward += copied * (bytes * (4 * keys + 2 * queries) + 8 * keys);
  }
  return memory;
}

std::string Describe(const AttentionSpec& spec) {
  return absl::StrCat("attention with rope ", spec.rope, " and window ", spec.window.value_or(0));
}

}  // namespace rankherd
