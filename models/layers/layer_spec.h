// This file describes one layer of a decoder. A family's file returns these specs, and the weight
// layout, the cache, the memory estimate and the computation all follow from them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "common/math.h"

namespace rankherd {

struct AttentionSpec {
  enum class QkNorm : uint8_t { kNone, kEachHead, kAllHeads };

  // With GQA, KV heads are replicated if there are fewer of them than tensor-parallel ranks.
  int64_t LocalHeads(int tp) const { return heads / tp; }
  int64_t LocalKvHeads(int tp) const { return DivideUp(kv_heads, tp); }

  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  // With a sliding window, a token attends to itself and to the `window` - 1 tokens before it. All
  // windowed layers of a model must have the same window.
  std::optional<int64_t> window = {};
  // The index of the layer's RoPE in ModelConfig::ropes.
  size_t rope = 0;
  QkNorm qk_norm = QkNorm::kNone;
  bool qkv_bias = false;
  bool output_bias = false;
  // Whether q_proj also gives a sigmoid gate for each element of attention's output.
  bool gated = false;
  // Whether the files hold Q, K and V as one matrix, qkv_proj.
  bool fused = false;
};

// A gated delta net (arXiv 2412.06464) is linear attention. For each value head it keeps a state of
// key_dim x value_dim numbers, which every token decays and then corrects. All such layers of a
// model must have the same sizes.
struct GatedDeltaSpec {
  // Returns the number of value heads that share one key head.
  int64_t group() const { return value_heads / key_heads; }
  // Returns the number of inputs that one key head has for each token: a query, a key, and a value
  // and two gates for each of its value heads.
  int64_t head_width() const { return 2 * key_dim + group() * (value_dim + 2); }

  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  // The number of tokens that the causal convolution before the recurrence reads.
  int64_t taps = 0;
};

struct MlpSpec {
  enum class Activation : uint8_t { kSilu, kGeluTanh };

  // The MLP is padded with zeros to a multiple of `tp`. The padding stays zero in training.
  int64_t LocalSize(int tp) const { return DivideUp(size, tp); }

  int64_t size = 0;
  Activation activation = Activation::kSilu;
  bool bias = false;
  // Whether the files hold the gate and up projections as one matrix, gate_up_proj.
  bool fused = false;
};

// All MoE layers of a model must have the same numbers of experts.
struct MoeSpec {
  // With kSigmoid, a fixed bias is added to the scores to choose the experts, but not to weigh
  // them.
  enum class Router : uint8_t { kSoftmax, kSigmoid };

  // A shared expert is an MLP that every token visits.
  struct SharedExpert {
    std::string module;
    int64_t size = 0;
    // Whether a sigmoid gate scales its output for each token.
    bool gated = false;
  };

  // The experts are padded with zeros to a multiple of `ways`.
  int64_t LocalExperts(int ways) const { return DivideUp(count, ways); }

  int64_t count = 0;
  int64_t per_token = 0;
  // The intermediate size of one expert.
  int64_t size = 0;
  Router router = Router::kSoftmax;
  // The experts form `groups` equal groups, and a token chooses within its best `chosen_groups`.
  int64_t groups = 1;
  int64_t chosen_groups = 1;
  // If `normalized` is set, a token's weights are scaled to sum to 1. They are then multiplied by
  // `scale`.
  bool normalized = false;
  double scale = 1;
  std::optional<SharedExpert> shared = {};
};

// LayerNorms has the module names of a layer's RMSNorms. An empty name means that there is none. A
// norm after a sublayer applies to its output, before that joins the residual stream.
struct LayerNorms {
  std::string before_mixer = "input_layernorm";
  std::string after_mixer = {};
  std::string before_mlp = "post_attention_layernorm";
  std::string after_mlp = {};
};

// A layer has two sublayers. The mixer moves information between tokens, and the MLP works on each
// token alone.
struct LayerSpec {
  AttentionSpec& attention() { return std::get<AttentionSpec>(mixer); }

  LayerNorms norms = {};
  std::variant<AttentionSpec, GatedDeltaSpec> mixer;
  std::variant<MlpSpec, MoeSpec> mlp;
};

}  // namespace rankherd
