// The gated delta net's two forms, against its definition token by token.
#include <numeric>

#include "tests/model/ops_fixture.h"
#include "worker/ops/delta_scan.h"
#include "worker/ops/delta_step.h"
#include "worker/ops/to_tensor.h"

namespace rankherd {
namespace {

constexpr GatedDeltaSpec kDelta = {
    .key_heads = 2, .value_heads = 4, .key_dim = 5, .value_dim = 19, .taps = 4};

// Returns the outputs of one whole sequence. `in` has the tokens, the convolution and the decay.
at::Tensor PlainDeltaNet(const std::vector<at::Tensor>& in) {
  const int64_t channels = in[1].size(2);
  const at::Tensor padded = at::cat({at::zeros_like(in[0][0]).expand({3, -1, -1}), in[0]});
  at::Tensor state = in[0].new_zeros({2, 2, kDelta.key_dim, kDelta.value_dim});
  std::vector<at::Tensor> outputs;
  for (int64_t token = 0; token < in[0].size(0); ++token) {
    const auto mixed = at::silu((padded.narrow(0, token, 4).slice(2, 0, channels) * in[1]).sum(0))
                           .split_with_sizes({5, 5, 38}, 1);
    const auto unit = [](const at::Tensor& x) {
      return (x / (x.square().sum(1, /*keepdim=*/true) + 1e-6).sqrt()).view({2, 1, 5, 1});
    };
    const auto gates = in[0][token].slice(1, channels).chunk(2, 1);
    state = state * (-in[2][0].exp() * at::softplus(gates[1] + in[2][1])).exp().view({2, 2, 1, 1});
    const at::Tensor error = mixed[2].view({2, 2, -1}) - (state * unit(mixed[1])).sum(2);
    state = state + unit(mixed[1]) * (error * gates[0].sigmoid().unsqueeze(2)).unsqueeze(2);
    outputs.push_back((state * unit(mixed[0])).sum(2).flatten(1) / std::sqrt(5));
  }
  return at::stack(outputs);
}

DeltaScan ScanOver(const std::vector<ScanSegment>& segments, int64_t tokens, at::Device device) {
  std::vector<int64_t> rows(tokens);
  std::iota(rows.begin(), rows.end(), 0);
  return {PlanScan(segments, rows, tokens, /*chunk_tokens=*/8, kDelta.taps - 1), device};
}

TEST_P(Ops, SegmentsForkTheStateOfTheirParentAndItsGradient) {
  // The second parent is shorter than the convolution.
  const DeltaScan scan =
      ScanOver({{9}, {3, 0}, {2}, {17, 0}, {8, 2}, {20}}, 59, Options().device());
  const auto own = [&](const Inputs& in) {
    return scan({&kDelta, in[0], in[1].to(at::kFloat), in[2].to(at::kFloat)});
  };
  const auto plain = [](const Inputs& in) {
    const Inputs parts = in[0].split_with_sizes({9, 3, 2, 17, 8, 20});
    const auto after = [&](const at::Tensor& parent, const at::Tensor& tokens) {
      return PlainDeltaNet({at::cat({parent, tokens}), in[1], in[2]}).slice(0, parent.size(0));
    };
    const at::Tensor none = in[0].slice(0, 0, 0);
    return at::cat({after(none, parts[0]), after(parts[0], parts[1]), after(none, parts[2]),
                    after(parts[0], parts[3]), after(parts[2], parts[4]), after(none, parts[5])});
  };
  ExpectSameFunction(
      {Random({59, 2, kDelta.head_width()}), Random({4, 2, 48}), Random({2, 2, 2}) - 1}, own,
      plain);
}

TEST_P(Ops, AStateGoesOnThroughChunksAndSingleTokens) {
  const at::Tensor tokens = Random({2, 30, 2, kDelta.head_width()});
  const DeltaInputs weights = {
      &kDelta, {}, Random({4, 2, 48}).to(at::kFloat), Random({2, 2, 2}).to(at::kFloat) - 1};
  const auto with = [&](const at::Tensor& own) {
    return DeltaInputs{&kDelta, own, weights.convolution, weights.decay};
  };
  const CachedState cache = {at::zeros({3, 3, 2, kDelta.head_width()}, tokens.options()),
                             at::zeros({4, 3, 5, 19}, Options())};
  const at::Tensor slots = ToIndex(std::vector{2, 0}, tokens.device());
  std::array<Inputs, 2> outputs;
  std::array<int64_t, 2> done = {};
  for (const std::vector<int64_t>& counts :
       {std::vector<int64_t>{2, 19}, {1, 1}, {26, 9}, {1, 1}}) {
    const at::Tensor both =
        at::cat({tokens[0].narrow(0, done[0], counts[0]), tokens[1].narrow(0, done[1], counts[1])});
    const at::Tensor found = counts[0] == 1
                                 ? StepStates(with(both), cache, slots)
                                 : ScanOver({{counts[0]}, {counts[1]}}, both.size(0), both.device())
                                       .Continue(with(both), cache, slots);
    for (const int i : {0, 1}) {
      outputs[i].push_back(found.split_with_sizes(counts)[i]);
      done[i] += counts[i];
    }
  }
  for (const int i : {0, 1}) {
    ExpectNear(at::cat(outputs[i]),
               PlainDeltaNet({tokens[i].to(at::kDouble), weights.convolution.to(at::kDouble),
                              weights.decay.to(at::kDouble)}));
  }
}

}  // namespace
}  // namespace rankherd
