#include "worker/layers/experts.h"

#include <optional>
#include <vector>

#include "worker/ops/pointwise.h"

namespace rankherd {
namespace {

// Of an i64 tensor on the CPU.
std::vector<int64_t> CountsIn(const at::Tensor& counts) {
  const at::Tensor dense = counts.contiguous();
  return {dense.const_data_ptr<int64_t>(), dense.const_data_ptr<int64_t>() + dense.numel()};
}

// Some of the tokens' visits to experts. Copies() and Sums() are each other's gradient. Neither
// adds in an order that the device chooses, so a layer that is computed again gets the same bits.
struct ExpertVisits {
  // [tokens, hidden] -> [visits, hidden]
  at::Tensor Copies(const at::Tensor& x) const {
    return x.index_select(0, choices.floor_divide(per_token));
  }
  at::Tensor Sums(const at::Tensor& rows) const {
    return rows.new_zeros({tokens * per_token, rows.size(1)})
        .index_copy_(0, choices, rows)
        .view({tokens, per_token, rows.size(1)})
        .sum(1);
  }

  at::Tensor Depart(const at::Tensor& x) const {
    return WithPullback(Copies(Detached(x)), {x}, [*this](const at::Tensor& gradient) {
      return std::vector{Sums(gradient)};
    });
  }
  // weights: of all choices
  at::Tensor Return(const at::Tensor& rows, const at::Tensor& weights) const {
    const at::Tensor weighted =
        rows * weights.index_select(0, choices).to(rows.scalar_type()).unsqueeze(1);
    return WithPullback(Sums(Detached(weighted)), {weighted}, [*this](const at::Tensor& gradient) {
      return std::vector{Copies(gradient)};
    });
  }

  // Indices into [tokens * per_token].
  at::Tensor choices;
  int64_t tokens;
  int64_t per_token;
};

// `rows` are ordered by expert, with so many for each.
at::Tensor RunExperts(const BlockParams& params, const at::Tensor& rows, const at::Tensor& counts) {
  const std::vector<int64_t> runs = CountsIn(counts);
  const at::Tensor gate_up = GroupedLinear(Operand::Kept(rows), params[Param::kGateUp], runs);
  return GroupedLinear(Swiglu(gate_up), params[Param::kDown], runs);
}

// The counts are of rows, by rank.
at::Tensor ExchangeRows(const ProcessGroup& ranks, const at::Tensor& rows, const at::Tensor& sent,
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

struct ExpertMixture::Routing {
  // Of each of the tokens' choices, in fp32: [tokens * per_token].
  at::Tensor weights;
  // Indices of the choices, ordered by expert.
  at::Tensor order;
  // Of the choices: [ranks, experts of a rank].
  at::Tensor counts;
};

ExpertMixture::Routing ExpertMixture::Route(const at::Tensor& tokens,
                                            const at::Tensor& router) const {
  const ExpertConfig& config = layout_.config.experts;
  // In bf16, scores would often tie, and rounding would choose the experts.
  auto [weights, experts] =
      at::linear(tokens.to(at::kFloat), router.to(at::kFloat)).softmax(1).topk(config.per_token, 1);
  if (config.normalized) weights = weights / weights.sum(1, /*keepdim=*/true);
  experts = experts.flatten();
  return {weights.flatten(), experts.argsort(/*stable=*/true, /*dim=*/0),
          experts.new_zeros({ranks_.size() * layout_.local.experts})
              .index_add_(0, experts, at::ones_like(experts))
              .view({ranks_.size(), -1})};
}

at::Tensor ExpertMixture::ByOwnExperts(const BlockParams& params, const at::Tensor& tokens) const {
  const Routing routing = Route(tokens, params[Param::kRouter]);
  const at::Tensor counts = routing.counts.cpu();
  const at::Tensor own = counts[ranks_.rank()];
  const auto before = counts.slice(0, 0, ranks_.rank()).sum().item<int64_t>();
  const ExpertVisits visits = {routing.order.narrow(0, before, own.sum().item<int64_t>()),
                               tokens.size(0), layout_.config.experts.per_token};
  return visits.Return(RunExperts(params, visits.Depart(tokens), own), routing.weights);
}

at::Tensor ExpertMixture::ByAllExperts(const std::string& label, const BlockParams& params,
                                       const at::Tensor& tokens) const {
  const Routing routing = Route(tokens, params[Param::kRouter]);
  const at::Tensor gathered = ranks_.AllGather(routing.counts.unsqueeze(0), label + ".counts");
  ranks_.Settle();
  const at::Tensor counts = gathered.cpu();  // [sender, receiver, expert]
  const at::Tensor arriving = counts.select(1, ranks_.rank());
  const at::Tensor sent = counts[ranks_.rank()].sum(1);
  const at::Tensor received = arriving.sum(1);

  const ExpertVisits visits = {routing.order, tokens.size(0), layout_.config.experts.per_token};
  const at::Tensor rows =
      ExchangeRows(ranks_, visits.Depart(tokens), sent, received, label + ".dispatch");
  // They come by sender, and then by expert. A plain integer would count as the repeats.
  const at::Tensor by_expert = at::repeat_interleave(gathered.select(1, ranks_.rank()).flatten(),
                                                     /*output_size=*/std::optional(rows.size(0)))
                                   .remainder(layout_.local.experts)
                                   .argsort(/*stable=*/true, /*dim=*/0);
  const at::Tensor results = RunExperts(params, rows.index_select(0, by_expert), arriving.sum(0))
                                 .index_select(0, by_expert.argsort());
  return visits.Return(ExchangeRows(ranks_, results, received, sent, label + ".combine"),
                       routing.weights);
}

at::Tensor ExpertMixture::operator()(const std::string& label, const BlockParams& params,
                                     const at::Tensor& stream) const {
  const at::Tensor normed =
      RmsNorm(parallel_.Enter(stream, label), params[Param::kMlpNorm], layout_.config.norm_eps)
          .value;
  if (dispatches_) {
    return parallel_.JoinTokens(ByAllExperts(label, params, parallel_.OwnTokens(normed)),
                                stream.size(0), label + ".sum");
  }
  return parallel_.Sum(ByOwnExperts(params, parallel_.AllTokens(normed, label + ".tokens")),
                       label + ".sum");
}

}  // namespace rankherd
