#include "worker/layers/target_logprobs.h"

#include <algorithm>
#include <utility>

#include "common/math.h"
#include "runtime/trace.h"
#include "worker/memory/device.h"

namespace rankherd {
namespace {

std::vector<int64_t> ChunkRows(int64_t rows, int64_t most) {
  std::vector<int64_t> chunks(DivideUp(rows, most), most);
  chunks.front() -= std::ssize(chunks) * most - rows;
  return chunks;
}

}  // namespace

TargetLogProbs::TargetLogProbs(const Decoder& decoder, const at::Tensor& normed,
                               at::Tensor unembedding, const at::Tensor& tokens, Settings settings)
    : decoder_(decoder),
      unembedding_(std::move(unembedding)),
      settings_(settings),
      chunk_rows_(ChunkRows(tokens.size(0),
                            std::max<int64_t>(1, settings.chunk_elements / unembedding_.size(0)))),
      targets_(decoder.RowsOf(tokens)),
      normed_(normed.detach().split_with_sizes(chunk_rows_)),
      rows_(targets_.rows.split_with_sizes(chunk_rows_)) {
  for (size_t chunk = 0; chunk < normed_.size(); ++chunk) {
    ReportProgressOn(unembedding_.device());
    last_logits_.reset();
    last_logits_ = decoder_.Logits(normed_[chunk], unembedding_, settings_.temperature);
    summaries_.push_back(SummarizeSoftmax(last_logits_, rows_[chunk], settings_.with_entropy));
  }
  const std::vector<at::Tensor> own = at::cat(summaries_).unbind(1);
  const at::Tensor figures =
      at::stack({own[kPeak] + own[kLse], own[kTargetLogProb], own[kEntropy]});
  // `parts` has each rank's log-sum-exp, target log-prob and entropy, each as [ranks, targets].
  const std::vector<at::Tensor> parts =
      decoder.ranks().AllGather(figures.unsqueeze(0), "head.softmax").unbind(1);
  const at::Tensor log_mass = parts[0].log_softmax(0);
  const at::Tensor owners = tokens.floor_divide(unembedding_.size(0)).unsqueeze(0);
  logprobs_ = (parts[1] + log_mass).gather(0, owners).squeeze(0);
  if (settings.with_entropy) entropy_ = (log_mass.exp() * (parts[2] - log_mass)).sum(0);
  own_log_mass_ = log_mass[decoder.ranks().rank()].unsqueeze(1);
}

at::Tensor TargetLogProbs::Backward(const at::Tensor& logprob_gradient,
                                    const at::Tensor& unembedding_gradient,
                                    const at::Tensor& entropy_gradient) {
  const TraceSpan span("backward", "log-probs");
  // d log p(token) / d logit(v) = ([v = token] - p(v)) / temperature
  // d entropy / d logit(v) = -p(v) (log p(v) + entropy) / temperature
  const at::Tensor scale = (logprob_gradient / settings_.temperature).unsqueeze(1);
  at::Tensor constant = -scale * own_log_mass_.exp();
  at::Tensor slope = at::zeros_like(constant);
  if (entropy_gradient.defined()) {
    slope = -entropy_gradient.unsqueeze(1) / settings_.temperature * own_log_mass_.exp();
    constant += slope * (own_log_mass_ + entropy_.unsqueeze(1));
  }
  const std::vector<at::Tensor> factors =
      at::cat({constant, slope, scale.masked_fill(targets_.foreign, 0)}, 1)
          .split_with_sizes(chunk_rows_);
  std::vector<at::Tensor> normed_gradients(normed_.size());
  for (size_t chunk = normed_.size(); chunk-- > 0;) {
    ReportProgressOn(unembedding_.device());
    at::Tensor logits = std::exchange(last_logits_, {});
    if (!logits.defined())
      logits = decoder_.Logits(normed_[chunk], unembedding_, settings_.temperature);
    const at::Tensor gradient = SoftmaxGradient(logits, rows_[chunk], summaries_[chunk],
                                                factors[chunk], unembedding_.scalar_type());
    logits.reset();
    normed_gradients[chunk] = Matmul(gradient, unembedding_);
    if (unembedding_gradient.defined())
      AddMatmul(unembedding_gradient, gradient.t(), normed_[chunk]);
  }
  return at::cat(normed_gradients);
}

}  // namespace rankherd
