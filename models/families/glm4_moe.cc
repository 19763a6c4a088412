// GLM-4.5 is a mixture of experts with a sigmoid router and a shared expert. Its first layers are
// dense, and it rotates half of each head.
#include "models/families/families.h"

namespace rankherd {
namespace {

MoeSpec ReadGlmExperts(ConfigReader& reader) {
  MoeSpec experts = ReadExperts(reader, "n_routed_experts");
  experts.router = MoeSpec::Router::kSigmoid;
  experts.groups = reader.Size("n_group", 1);
  experts.chosen_groups = reader.Size("topk_group", 1);
  experts.normalized = reader.Flag("norm_topk_prob", true);
  experts.scale = reader.Positive("routed_scaling_factor", 1);
  experts.shared = {"mlp.shared_experts", experts.size * reader.Size("n_shared_experts", 1)};
  const int64_t in_group = experts.count / experts.groups;
  if (experts.count % experts.groups != 0 || in_group < 2)
    reader.Fail("n_group", "must divide the experts into groups of at least 2");
  if (experts.chosen_groups > experts.groups ||
      experts.chosen_groups * in_group < experts.per_token)
    reader.Fail("topk_group", "must be at most n_group, and leave num_experts_per_tok experts");
  if (experts.shared->size > 1 << 24) reader.Refuse("n_shared_experts");
  return experts;
}

}  // namespace

ModelConfig ReadGlm4Moe(ConfigReader& reader) {
  using QkNorm = AttentionSpec::QkNorm;
  const QkNorm qk_norm = reader.Flag("use_qk_norm") ? QkNorm::kEachHead : QkNorm::kNone;
  ModelConfig config = ReadDecoder(
      reader, {.attention = {.qk_norm = qk_norm, .qkv_bias = reader.Flag("attention_bias")},
               .kv_heads = 8,
               .max_positions = 131072,
               .norm_eps = 1e-5,
               .rope = {.rotated_share = 0.5}});
  const MoeSpec experts = ReadGlmExperts(reader);
  const int64_t layers = std::ssize(config.layers);
  for (int64_t index = reader.Index("first_k_dense_replace", 1); index < layers; ++index)
    config.layers[index].mlp = experts;

  // The published files number their layers for speculative decoding after the model's own.
  const int64_t drafts = reader.Index("num_nextn_predict_layers", 0);
  if (drafts > 16) reader.Refuse("num_nextn_predict_layers", "up to 16 are");
  for (int64_t index = layers; index < layers + drafts && !reader.problem(); ++index)
    config.files.unused.push_back(absl::StrCat("model.layers.", index, "."));
  RefuseOtherFeatures(reader);
  return config;
}

}  // namespace rankherd
