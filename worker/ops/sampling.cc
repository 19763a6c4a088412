#include "worker/ops/sampling.h"

#include <map>
#include <tuple>
#include <vector>

#include "common/math.h"
#include "worker/ops/gpu/launch.h"
#include "worker/ops/softmax.h"

namespace rankherd {
namespace {

// Returns the probability of each row's least likely token that passes top-k and top-p: [rows, 1].
at::Tensor TopKThreshold(const at::Tensor& probs, int64_t top_k, double top_p) {
  const at::Tensor descending = std::get<0>(probs.topk(top_k, 1));
  if (top_p >= 1) return descending.narrow(1, top_k - 1, 1);
  const at::Tensor mass = descending.cumsum(1, at::kDouble);
  const at::Tensor last = at::searchsorted(mass, top_p * mass.narrow(1, top_k - 1, 1));
  return descending.gather(1, last.clamp_max(top_k - 1));
}

struct Inverted {
  at::Tensor index;
  // How far into the chosen item's weight the sampled point lies, in [0, 1). It can serve as the
  // uniform number for sampling within that item.
  at::Tensor rest;
};

// Picks one item per row, in proportion to its weight, by inverting the CDF at `uniforms`.
// `weights` is [rows, items], and `uniforms` and the results are [rows, 1].
Inverted Invert(const at::Tensor& weights, const at::Tensor& uniforms) {
  const int64_t items = weights.size(1);
  const at::Tensor ends = weights.cumsum(1, at::kDouble);
  const at::Tensor points = uniforms * ends.narrow(1, items - 1, 1);
  // Only NaNs can put the index past the end, and the caller detects those in the token's log-prob.
  const at::Tensor index =
      at::searchsorted(ends, points, /*out_int32=*/false, /*right=*/true).clamp_max(items - 1);
  const at::Tensor rest = 1 - (ends.gather(1, index) - points) / weights.gather(1, index);
  return {index, rest.clamp(0, 1 - 1e-12)};
}

// Returns [rows, 1] tokens, and sets the entries of `probs` that the filters drop to 0.
at::Tensor DrawFromProbabilities(const at::Tensor& probs, const at::Tensor& uniforms,
                                 const DrawSettings& sampling) {
  const int64_t vocab = probs.size(1);
  const auto top_k = static_cast<int64_t>(sampling.top_k);
  if (top_k > 0 && top_k < vocab) {
    probs.masked_fill_(probs < TopKThreshold(probs, top_k, sampling.top_p), 0);
  } else if (sampling.top_p < 1) {
    probs.masked_fill_(probs < TopPThreshold(probs, sampling.top_p), 0);
  }
  if (sampling.min_p > 0)
    probs.masked_fill_(probs < probs.amax(1, /*keepdim=*/true) * sampling.min_p, 0);
  // Sampling picks a chunk of the vocabulary first, and then a token in that chunk. This avoids a
  // cumulative sum over the whole vocabulary.
  constexpr int64_t kChunk = 128;
  const int64_t missing = RoundUp(vocab, kChunk) - vocab;
  const at::Tensor chunks =
      (missing == 0 ? probs : at::constant_pad_nd(probs, {0, missing})).unflatten(1, {-1, kChunk});
  const auto [chunk, rest] = Invert(chunks.sum(2), uniforms.unsqueeze(1));
  const at::Tensor within = chunks.gather(1, chunk.unsqueeze(2).expand({-1, 1, kChunk}));
  return (chunk * kChunk + Invert(within.squeeze(1), rest).index).clamp_max(vocab - 1);
}

// Samples rows that differ only in their uniform numbers, and may overwrite `logits`.
at::Tensor SampleAlike(const at::Tensor& logits, const at::Tensor& uniforms,
                       const DrawSettings& sampling) {
  // Greedy decoding compares logits, because different logits may round to the same probability.
  at::Tensor drawn = sampling.top_k == 1 ? logits.argmax(1, /*keepdim=*/true) : at::Tensor();
  if (sampling.temperature != 1) logits.div_(sampling.temperature);
  const at::Tensor probs = ToProbabilities(logits);
  if (!drawn.defined()) drawn = DrawFromProbabilities(probs, uniforms, sampling);
  return at::cat({drawn.to(at::kDouble), probs.gather(1, drawn).to(at::kDouble).log()}, 1);
}

}  // namespace

at::Tensor ToSettingsTensor(std::span<const DrawSettings> settings) {
  at::Tensor tensor =
      at::empty({std::ssize(settings), sizeof(DrawSettings) / sizeof(double)}, at::kDouble);
  std::ranges::copy(settings, static_cast<DrawSettings*>(tensor.data_ptr()));
  return tensor;
}

at::Tensor SampleTokens(const at::Tensor& logits, const at::Tensor& settings) {
  at::Tensor found = settings.new_empty({logits.size(0), 2});
  if (SuitsGpuKernels(logits)) {
    gpu::Launch(gpu::Sample{gpu::Input(logits), gpu::ListOf<DrawSettings>(settings),
                            gpu::ListOf<double>(found, /*is_output=*/true)},
                logits.size(0),
                std::max<int64_t>(2 * gpu::kWarp, DivideUp(logits.size(1), gpu::kPack)));
    return found;
  }
  const at::Tensor on_host = settings.cpu();
  const auto* all = static_cast<const DrawSettings*>(on_host.const_data_ptr());
  std::map<std::tuple<double, double, double, double>, std::vector<int64_t>> by_settings;
  for (int64_t row = 0; row < logits.size(0); ++row)
    by_settings[{all[row].temperature, all[row].top_k, all[row].top_p, all[row].min_p}].push_back(
        row);
  const at::Tensor uniforms = settings.select(1, offsetof(DrawSettings, uniform) / sizeof(double));
  if (by_settings.size() == 1) return SampleAlike(logits.contiguous(), uniforms, all[0]);
  for (const auto& [key, own] : by_settings) {
    const at::Tensor rows = at::tensor(own).to(logits.device());
    found.index_copy_(0, rows,
                      SampleAlike(logits.index_select(0, rows), uniforms.index_select(0, rows),
                                  all[own.front()]));
  }
  return found;
}

}  // namespace rankherd
