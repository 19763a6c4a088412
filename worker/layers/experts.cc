#include "worker/layers/experts.h"

#include <numeric>
#include <optional>
#include <vector>

#include "batch/work_sizes.h"
#include "worker/ops/grouped_matmul.h"
#include "worker/ops/pointwise.h"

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

// Runs a differentiable all-to-all. `sent` and `received` count the rows for and from each rank.
at::Tensor AllToAllRows(const ProcessGroup& ranks, const at::Tensor& rows, const at::Tensor& sent,
                        const at::Tensor& received, const std::string& label) {
  const int64_t width = rows.size(1);
  const auto move = [ranks, width](const at::Tensor& x, const at::Tensor& out, const at::Tensor& in,
                                   const std::string& name) {
    return ranks.AllToAll(x.contiguous(), CountsIn(out * width), CountsIn(in * width), name)
        .view({-1, width});
  };
  return WithPullback(move(Detached(rows), sent, received, label), {rows},
                      [=](const at::Tensor& gradient) {
                        return std::vector{move(gradient, received, sent, label + ".backward")};
                      });
}

}  // namespace

struct MoeLayer::Routing {
  // The router's weight for each (token, expert) choice, in fp32: [tokens * per_token].
  at::Tensor weights;
  // The indices of the choices, sorted by expert.
  at::Tensor order;
  // The number of tokens that chose each expert: [ranks, experts per rank].
  at::Tensor counts;
};

MoeLayer::Routing MoeLayer::Route(const at::Tensor& tokens, const at::Tensor& router) const {
  const ExpertConfig& config = layout_.config.experts;
  // The router runs in fp32. In bf16 its probabilities would often tie, and rounding would choose
  // the experts.
  auto [weights, experts] =
      at::linear(tokens.to(at::kFloat), router.to(at::kFloat)).softmax(1).topk(config.per_token, 1);
  if (config.normalized) weights = weights / weights.sum(1, /*keepdim=*/true);
  experts = experts.flatten();
  return {weights.flatten(), experts.argsort(/*stable=*/true, /*dim=*/0),
          experts.new_zeros({ranks_.size() * layout_.local.experts})
              .index_add_(0, experts, at::ones_like(experts))
              .view({ranks_.size(), -1})};
}

at::Tensor MoeLayer::ForwardLocalExperts(const BlockParams& params,
                                         const at::Tensor& tokens) const {
  const Routing routing = Route(tokens, params[Param::kRouter]);
  const at::Tensor own = routing.counts[ranks_.rank()];
  at::Tensor choices = routing.order;
  std::optional<int64_t> padded_rows;
  std::vector<int64_t> lengths;
  if (ranks_.size() > 1) {
    if (tokens.size(0) <= kMaxDecodeRows && IsCapturable(layout_, tokens)) {
      const at::Tensor before = routing.counts.slice(0, 0, ranks_.rank()).sum();
      // This rank's choices move to the front, and the others follow as rows that no expert takes.
      padded_rows = choices.size(0);
      choices = choices.index_select(
          0, (at::arange(*padded_rows, choices.options()) + before).remainder(*padded_rows));
    } else {
      const at::Tensor counts = routing.counts.cpu();
      lengths = CountsIn(counts[ranks_.rank()]);
      choices = choices.narrow(0, counts.slice(0, 0, ranks_.rank()).sum().item<int64_t>(),
                               std::reduce(lengths.begin(), lengths.end()));
    }
  }
  const TokenPermutation permutation = {choices, tokens.size(0), layout_.config.experts.per_token};
  const Runs runs = lengths.empty() ? Runs(own, padded_rows) : Runs(own, std::move(lengths));
  return permutation.Unpermute(RunExperts(params, permutation.Permute(tokens), runs),
                               routing.weights);
}

at::Tensor MoeLayer::ForwardExpertParallel(const std::string& label, const BlockParams& params,
                                           const at::Tensor& tokens) const {
  const Routing routing = Route(tokens, params[Param::kRouter]);
  const at::Tensor gathered = ranks_.AllGather(routing.counts.unsqueeze(0), label + ".counts");
  ranks_.Settle();
  const at::Tensor counts = gathered.cpu();  // [sender, receiver, expert]
  const at::Tensor sent = counts[ranks_.rank()].sum(1);
  const at::Tensor received = counts.select(1, ranks_.rank()).sum(1);

  const TokenPermutation permutation = {routing.order, tokens.size(0),
                                        layout_.config.experts.per_token};
  const at::Tensor rows =
      AllToAllRows(ranks_, permutation.Permute(tokens), sent, received, label + ".dispatch");
  // The rows arrive sorted by sender and then by expert, and this sorts them by expert alone. The
  // output size is wrapped in std::optional, or it would select the overload that takes `repeats`.
  const at::Tensor own = gathered.select(1, ranks_.rank());
  const at::Tensor by_expert = at::repeat_interleave(own.flatten(),
                                                     /*output_size=*/std::optional(rows.size(0)))
                                   .remainder(layout_.local.experts)
                                   .argsort(/*stable=*/true, /*dim=*/0);
  const Runs runs(own.sum(0), CountsIn(counts.select(1, ranks_.rank()).sum(0)));
  const at::Tensor results = RunExperts(params, rows.index_select(0, by_expert), runs)
                                 .index_select(0, by_expert.argsort());
  return permutation.Unpermute(AllToAllRows(ranks_, results, received, sent, label + ".combine"),
                               routing.weights);
}

bool MoeLayer::IsCapturable(const WeightLayout& layout, const at::Tensor& like) {
  const ModelConfig& config = layout.config;
  return config.experts.layers.empty() ||
         (layout.local.experts <= kMaxGroupedRuns &&
          HasGroupedGemm(like, {config.hidden_size, config.experts.intermediate_size,
                                config.lora ? config.lora->rank : 0}));
}

at::Tensor MoeLayer::operator()(const std::string& label, const BlockParams& params,
                                const at::Tensor& normed) const {
  if (expert_parallel_) {
    return parallel_.JoinTokens(ForwardExpertParallel(label, params, parallel_.OwnTokens(normed)),
                                normed.size(0), label + ".sum");
  }
  return parallel_.Sum(ForwardLocalExperts(params, parallel_.AllTokens(normed, label + ".tokens")),
                       label + ".sum");
}

}  // namespace rankherd
