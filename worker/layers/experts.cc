// This file computes a mixture-of-experts (MoE) layer, in which a router sends each token to its
// top-k experts.
//
// Routing is dropless, and an expert may get no tokens. An expert is never split across ranks. With
// expert parallelism (`ep`), each rank routes its own tokens, and all-to-alls carry them to their
// experts' ranks and back. Without it, every tensor-parallel rank routes all tokens and runs its
// own experts, and the ranks' outputs are summed.
//
// With grouped GEMMs, the host does not wait for the routing, except to size buffers: those of the
// all-to-alls with `ep`, and otherwise those of a batch that is larger than a decoding batch, if
// tensor parallelism divides the experts.
#include <numeric>
#include <optional>
#include <vector>

#include "batch/work_sizes.h"
#include "worker/layers/router.h"
#include "worker/layers/sublayer.h"
#include "worker/ops/grouped_matmul.h"
#include "worker/ops/pointwise.h"
#include "worker/parallel/all_to_all.h"

namespace rankherd {
namespace {

// Copies an int64 tensor on the CPU into a vector.
std::vector<int64_t> CountsIn(const at::Tensor& counts) {
  const at::Tensor dense = counts.contiguous();
  return {dense.const_data_ptr<int64_t>(), dense.const_data_ptr<int64_t>() + dense.numel()};
}

// TokenPermutation copies tokens into the order of the experts that they chose, and sums the
// experts' outputs back by token. Copies() and Sums() are each other's gradient. Neither adds in an
// order that the device chooses, so recomputing a layer gives the same bits.
struct TokenPermutation {
  // Returns a copy of its token for each choice: [tokens, hidden] -> [choices, hidden].
  at::Tensor Copies(const at::Tensor& x) const {
    return x.index_select(0, choices.floor_divide(per_token));
  }
  at::Tensor Sums(const at::Tensor& rows) const {
    return rows.new_zeros({tokens * per_token, rows.size(1)})
        .index_copy_(0, choices, rows)
        .view({tokens, per_token, rows.size(1)})
        .sum(1);
  }

  at::Tensor Permute(const at::Tensor& x) const {
    return WithPullback(Copies(Detached(x)), {x}, [*this](const at::Tensor& gradient) {
      return std::vector{Sums(gradient)};
    });
  }
  // Scales each expert output by its router weight, and sums the outputs of each token. `weights`
  // is [tokens * per_token], and so also covers choices that are not in `choices`.
  at::Tensor Unpermute(const at::Tensor& rows, const at::Tensor& weights) const {
    const at::Tensor weighted =
        rows * weights.index_select(0, choices).to(rows.scalar_type()).unsqueeze(1);
    return WithPullback(Sums(Detached(weighted)), {weighted}, [*this](const at::Tensor& gradient) {
      return std::vector{Copies(gradient)};
    });
  }

  // The (token, expert) choices to process, as indices into [tokens * per_token].
  at::Tensor choices;
  int64_t tokens;
  int64_t per_token;
};

at::Tensor ExpertLinear(const Operand& x, const BlockParams& params, Param weight,
                        const Runs& runs) {
  at::Tensor product = GroupedLinear(x, params[weight], runs);
  const Adapter adapter = params.AdapterOf(weight);
  if (!adapter.defined()) return product;
  const at::Tensor activations = GroupedLinear(x, adapter.a, runs) * adapter.scale;
  return product + GroupedLinear(Operand::Kept(activations), adapter.b, runs);
}

// Runs this rank's expert MLPs. Each expert has one of the `runs` of `rows`.
at::Tensor RunExperts(const BlockParams& params, const at::Tensor& rows, const Runs& runs) {
  const at::Tensor gate_up = ExpertLinear(Operand::Kept(rows), params, Param::kGateUp, runs);
  return ExpertLinear(Swiglu(gate_up), params, Param::kDown, runs);
}

// `sent` and `received` count the rows for and from each rank.
at::Tensor AllToAllRows(const ProcessGroup& ranks, const at::Tensor& rows, const at::Tensor& sent,
                        const at::Tensor& received, const std::string& label) {
  const int64_t width = rows.size(1);
  return AllToAll(ranks, rows, CountsIn(sent * width), CountsIn(received * width), label)
      .view({-1, width});
}

struct Routing {
  // The router's weight for each (token, expert) choice, in fp32: [tokens * per_token].
  at::Tensor weights;
  // The indices of the choices, sorted by expert.
  at::Tensor order;
  // The number of tokens that chose each expert: [ranks, experts per rank].
  at::Tensor counts;
};

Routing SortByExpert(const MoeSpec& spec, const ExpertChoices& choices, int ranks) {
  const at::Tensor experts = choices.experts.flatten();
  return {choices.weights.flatten(), experts.argsort(/*stable=*/true, /*dim=*/0),
          experts.new_zeros({ranks * spec.LocalExperts(ranks)})
              .index_add_(0, experts, at::ones_like(experts))
              .view({ranks, -1})};
}

// Returns only the contribution of this rank's experts.
at::Tensor ForwardLocalExperts(const MoeSpec& spec, const Sublayer& layer, const at::Tensor& tokens,
                               const Routing& routing) {
  const ProcessGroup& ranks = layer.mesh.experts;
  const at::Tensor own = routing.counts[ranks.rank()];
  at::Tensor choices = routing.order;
  std::optional<int64_t> padded_rows;
  std::vector<int64_t> lengths;
  if (ranks.size() > 1) {
    if (tokens.size(0) <= kMaxDecodeRows && AreExpertsCapturable(layer.layout, tokens)) {
      const at::Tensor before = routing.counts.slice(0, 0, ranks.rank()).sum();
      // This rank's choices move to the front, and the others follow as rows that no expert takes.
      padded_rows = choices.size(0);
      choices = choices.index_select(
          0, (at::arange(*padded_rows, choices.options()) + before).remainder(*padded_rows));
    } else {
      const at::Tensor counts = routing.counts.cpu();
      lengths = CountsIn(counts[ranks.rank()]);
      choices = choices.narrow(0, counts.slice(0, 0, ranks.rank()).sum().item<int64_t>(),
                               std::reduce(lengths.begin(), lengths.end()));
    }
  }
  const TokenPermutation permutation = {choices, tokens.size(0), spec.per_token};
  const Runs runs = lengths.empty() ? Runs(own, padded_rows) : Runs(own, std::move(lengths));
  return permutation.Unpermute(RunExperts(layer.params, permutation.Permute(tokens), runs),
                               routing.weights);
}

// Returns the whole output, by sending the tokens to their experts' ranks.
at::Tensor ForwardExpertParallel(const MoeSpec& spec, const Sublayer& layer,
                                 const at::Tensor& tokens, const Routing& routing) {
  const ProcessGroup& ranks = layer.mesh.experts;
  const std::string& label = layer.label;
  const at::Tensor gathered = ranks.AllGather(routing.counts.unsqueeze(0), label + ".counts");
  ranks.Settle();
  const at::Tensor counts = gathered.cpu();  // [sender, receiver, expert]
  const at::Tensor sent = counts[ranks.rank()].sum(1);
  const at::Tensor received = counts.select(1, ranks.rank()).sum(1);

  const TokenPermutation permutation = {routing.order, tokens.size(0), spec.per_token};
  const at::Tensor rows =
      AllToAllRows(ranks, permutation.Permute(tokens), sent, received, label + ".dispatch");
  // The rows arrive sorted by sender and then by expert, and this sorts them by expert alone. The
  // output size is wrapped in std::optional, or it would select the overload that takes `repeats`.
  const at::Tensor own = gathered.select(1, ranks.rank());
  const at::Tensor by_expert = at::repeat_interleave(own.flatten(),
                                                     /*output_size=*/std::optional(rows.size(0)))
                                   .remainder(spec.LocalExperts(ranks.size()))
                                   .argsort(/*stable=*/true, /*dim=*/0);
  const Runs runs(own.sum(0), CountsIn(counts.select(1, ranks.rank()).sum(0)));
  const at::Tensor results = RunExperts(layer.params, rows.index_select(0, by_expert), runs)
                                 .index_select(0, by_expert.argsort());
  return permutation.Unpermute(AllToAllRows(ranks, results, received, sent, label + ".combine"),
                               routing.weights);
}

// Returns the output of this rank's part of the shared expert.
at::Tensor ForwardSharedExpert(const BlockParams& params, const at::Tensor& tokens) {
  const auto linear = [&](const Operand& x, Param weight) {
    return Linear(x, params[weight], /*bias=*/{}, params.AdapterOf(weight));
  };
  const Operand input = Operand::Kept(tokens);
  const at::Tensor output = linear(Swiglu(linear(input, Param::kSharedGateUp)), Param::kSharedDown);
  return params[Param::kSharedGate].defined() ? output * linear(input, Param::kSharedGate).sigmoid()
                                              : output;
}

}  // namespace

bool AreExpertsCapturable(const WeightLayout& layout, const at::Tensor& like) {
  const ModelConfig& config = layout.config;
  const MoeSpec* spec = config.experts();
  return spec == nullptr ||
         (spec->LocalExperts(layout.partition.expert_ways()) <= kMaxGroupedRuns &&
          HasGroupedGemm(like,
                         {config.hidden_size, spec->size, config.lora ? config.lora->rank : 0}));
}

at::Tensor Forward(const MoeSpec& spec, const Sublayer& own, const Operand& normed) {
  // If `ep` equals `tp`, the weights lie as they do without it. A shared expert is then split, so
  // each rank must see all tokens.
  const bool divides_tokens = (spec.shared ? own.layout.partition.ep : own.mesh.shape.ep) > 1;
  const at::Tensor tokens = divides_tokens
                                ? own.parallel.OwnTokens(normed.value)
                                : own.parallel.AllTokens(normed.value, own.label + ".tokens");
  at::Tensor replayed = own.context.ExpertsToReplay(own.block);
  if (divides_tokens && replayed.defined()) replayed = own.parallel.ShareOf(replayed);
  const ExpertChoices choices = ChooseExperts(spec, own.params, tokens, replayed);
  if (!divides_tokens) own.context.RecordExperts(own.block, choices.experts);

  const Routing routing = SortByExpert(spec, choices, own.mesh.experts.size());
  at::Tensor output = divides_tokens ? ForwardExpertParallel(spec, own, tokens, routing)
                                     : ForwardLocalExperts(spec, own, tokens, routing);
  if (spec.shared) output = output + ForwardSharedExpert(own.params, tokens);
  return divides_tokens ? own.parallel.JoinTokens(output, normed.value.size(0), own.label + ".sum")
                        : own.parallel.Sum(output, own.label + ".sum");
}

}  // namespace rankherd
