// CUDA's flash and memory-efficient attention, computed from the definition in fp32.
#include <cmath>
#include <optional>

#include "tests/simulated_gpu/references.h"

namespace rankherd::simulated_gpu {
namespace {

using torch::jit::Stack;

// The corner of the score matrix through which the diagonal of a causal mask runs. The values are
// those of the efficient kernel's custom_mask_type.
enum class Diagonal : uint8_t { kNone, kTopLeft, kBottomRight };

// Attention with heads first: query [..., heads, queries, dim], and key and value likewise.
struct Attention {
  at::Tensor ForEachHead(const at::Tensor& x) const {
    return x.repeat_interleave(query.size(-3) / x.size(-3), -3);
  }
  at::Tensor SumOverHeads(const at::Tensor& x) const {
    return x.unflatten(-3, {key.size(-3), -1}).sum(-3);
  }

  at::Tensor Scores() const {
    at::Tensor scores = query.matmul(ForEachHead(key).mT()) * scale;
    if (bias.defined()) scores += bias;
    if (diagonal == Diagonal::kNone) return scores;
    const int64_t shift = diagonal == Diagonal::kTopLeft ? 0 : key.size(-2) - query.size(-2);
    const at::Tensor all = at::ones({query.size(-2), key.size(-2)}, at::kBool);
    if (earlier_keys >= 0) scores.masked_fill_(all.tril(shift - earlier_keys - 1), -INFINITY);
    return scores.masked_fill_(all.triu(shift + 1), -INFINITY);
  }

  // Returns the output and the log-sum-exp. As in flash attention, a query that sees no key gets
  // zeros and infinity.
  std::pair<at::Tensor, at::Tensor> Forward() const {
    const at::Tensor scores = Scores();
    const at::Tensor lse = scores.logsumexp(-1);
    lse.masked_fill_(lse.isneginf(), INFINITY);
    return {(scores - lse.unsqueeze(-1)).exp().matmul(ForEachHead(value)), lse};
  }

  // Like the kernels, it trusts the output and the log-sum-exp that it is given.
  std::array<at::Tensor, 3> Backward(const at::Tensor& gradient, const at::Tensor& output,
                                     const at::Tensor& lse) const {
    const at::Tensor probs = (Scores() - lse.unsqueeze(-1)).exp();
    const at::Tensor of_scores =
        probs * scale *
        (gradient.matmul(ForEachHead(value).mT()) - (gradient * output).sum(-1, /*keepdim=*/true));
    return {of_scores.matmul(ForEachHead(key)), SumOverHeads(of_scores.mT().matmul(query)),
            SumOverHeads(probs.mT().matmul(gradient))};
  }

  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor bias;
  double scale;
  Diagonal diagonal;
  // The number of keys that a causal query sees before its own, or -1 if it sees all.
  int64_t earlier_keys;
};

// The kernels have tokens before heads. This turns either order into the other.
at::Tensor Turned(const at::Tensor& x) { return x.transpose(-3, -2); }

Attention AttentionOf(const HostCall& call) {
  const auto size = [&](const char* option) {
    return call[option].toOptional<int64_t>().value_or(-1);
  };
  const bool has_window = size("window_size_left") >= 0 || size("window_size_right") >= 0;
  TORCH_CHECK_NOT_IMPLEMENTED(
      size("window_size") < 0 && (!has_window || call["is_causal"].toBool()),
      "only flash attention's causal window is simulated");
  for (const char* option : {"alibi_slopes", "cu_seqlens_q", "seqlen_k", "block_table"})
    TORCH_CHECK_NOT_IMPLEMENTED(!call.Wide(option).defined(), option, " is not simulated");
  TORCH_CHECK_NOT_IMPLEMENTED(call["dropout_p"].toDouble() == 0, "dropout is not simulated");
  const at::Tensor query = call.Wide("query");
  const c10::IValue mask_type = call["custom_mask_type"];
  return {Turned(query),
          Turned(call["key"].toTensor()),
          Turned(call["value"].toTensor()),
          call.Wide("bias"),
          call["scale"].toOptional<double>().value_or(1 / std::sqrt(query.size(-1))),
          !mask_type.isNone()          ? static_cast<Diagonal>(mask_type.toInt())
          : call["is_causal"].toBool() ? Diagonal::kBottomRight
                                       : Diagonal::kNone,
          size("window_size_left")};
}

// The tokens of one sequence. Keys are widened only here, because they may be a whole KV cache.
struct Sequence {
  at::Tensor Queries(const at::Tensor& x, int64_t axis = -2) const {
    return x.narrow(axis, first_query, queries);
  }
  at::Tensor Keys(const at::Tensor& x) const { return x.narrow(-2, first_key, keys); }
  Attention Within(Attention all) const {
    all.query = Queries(all.query);
    all.key = Keys(all.key).to(at::kFloat);
    all.value = Keys(all.value).to(at::kFloat);
    return all;
  }

  int64_t first_query;
  int64_t queries;
  int64_t first_key;
  int64_t keys;
};

// A dense batch is computed as one sequence with a leading axis.
std::vector<Sequence> SequencesOf(const HostCall& call, const Attention& all) {
  const at::Tensor query_bounds = call.Wide("cum_seq_q");
  if (!query_bounds.defined()) return {{0, all.query.size(-2), 0, all.key.size(-2)}};
  const at::Tensor key_bounds = call.Wide("cum_seq_k");
  const at::Tensor used_keys = call.Wide("seqused_k");
  const int32_t* queries = query_bounds.const_data_ptr<int32_t>();
  const int32_t* keys = key_bounds.const_data_ptr<int32_t>();
  std::vector<Sequence> sequences;
  for (int64_t i = 0; i + 1 < query_bounds.numel(); ++i) {
    const Sequence sequence = {
        queries[i], queries[i + 1] - queries[i], keys[i],
        used_keys.defined() ? used_keys.const_data_ptr<int32_t>()[i] : keys[i + 1] - keys[i]};
    TORCH_CHECK(sequence.queries <= call["max_q"].toInt() && sequence.keys <= call["max_k"].toInt(),
                "a sequence is longer than max_q or max_k, which size the kernel's grid");
    sequences.push_back(sequence);
  }
  return sequences;
}

Stack AttendBackward(const HostCall& call, const std::string& gradient_name) {
  const Attention all = AttentionOf(call);
  const at::Tensor gradient = Turned(call.Wide(gradient_name));
  const at::Tensor output = Turned(call.Wide("out"));
  const auto zeros = [](const at::Tensor& x) { return at::zeros(x.sizes()); };
  const std::array sums = {zeros(all.query), zeros(all.key), zeros(all.value)};
  for (const Sequence& sequence : SequencesOf(call, all)) {
    const auto [query, key, value] =
        sequence.Within(all).Backward(sequence.Queries(gradient), sequence.Queries(output),
                                      sequence.Queries(call.Wide("logsumexp"), -1));
    sequence.Queries(sums[0]).copy_(query);
    sequence.Keys(sums[1]).copy_(key);
    sequence.Keys(sums[2]).copy_(value);
  }
  return {Turned(sums[0]), Turned(sums[1]), Turned(sums[2])};
}

}  // namespace

Stack FlashForward(const HostCall& call) {
  const Attention all = AttentionOf(call);
  const at::Tensor outputs = at::zeros(all.query.sizes());
  const at::Tensor lses = at::zeros(all.query.select(-1, 0).sizes());
  for (const Sequence& sequence : SequencesOf(call, all)) {
    const auto [output, lse] = sequence.Within(all).Forward();
    sequence.Queries(outputs).copy_(output);
    sequence.Queries(lses, -1).copy_(lse);
  }
  return {Turned(outputs), lses};
}

// The efficient kernel pads its log-sum-exp to a multiple of 32 queries.
Stack EfficientForward(const HostCall& call) {
  const Stack found = FlashForward(call);
  if (!call["compute_log_sumexp"].toBool()) return {found[0]};
  const at::Tensor& lse = found[1].toTensor();
  return {found[0], at::constant_pad_nd(lse, {0, -lse.size(-1) & 31}, INFINITY)};
}

Stack FlashBackward(const HostCall& call) { return AttendBackward(call, "grad_out"); }

Stack EfficientBackward(const HostCall& call) {
  TORCH_CHECK_NOT_IMPLEMENTED(!call["bias_requires_grad"].toBool(),
                              "the gradient of a bias is not simulated");
  return AttendBackward(call, "grad_out_");
}

}  // namespace rankherd::simulated_gpu
