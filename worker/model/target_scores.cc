#include "worker/model/target_scores.h"

#include <algorithm>
#include <utility>

#include "common/trace.h"
#include "worker/model/device.h"

namespace rankherd {

TargetScores::TargetScores(const Decoder& decoder, const at::Tensor& normed, at::Tensor unembedding,
                           const at::Tensor& tokens, Settings settings)
    : decoder_(decoder),
      unembedding_(std::move(unembedding)),
      settings_(settings),
      chunk_rows_(std::max<int64_t>(1, settings.chunk_elements / unembedding_.size(0))),
      targets_(decoder.RowsOf(tokens)),
      normed_(normed.detach().split(chunk_rows_)),
      rows_(targets_.rows.unsqueeze(1).split(chunk_rows_)) {
  std::vector<at::Tensor> chunks(normed_.size());
  for (size_t chunk = 0; chunk < chunks.size(); ++chunk) chunks[chunk] = ScoreChunk(chunk);
  // Each is [ranks, targets].
  const std::vector<at::Tensor> parts =
      decoder.ranks().Gather(at::cat(chunks, 1).unsqueeze(0), "head.softmax").unbind(1);
  const at::Tensor log_mass = parts[0].log_softmax(0);
  const at::Tensor owners = tokens.floor_divide(unembedding_.size(0)).unsqueeze(0);
  logprobs_ = (parts[1] + log_mass).gather(0, owners).squeeze(0);
  if (settings.with_entropy) entropy_ = (log_mass.exp() * (parts[2] - log_mass)).sum(0);
  own_log_mass_ = log_mass[decoder.ranks().rank()].unsqueeze(1);
}

at::Tensor TargetScores::ScoreChunk(size_t chunk) {
  ReportProgressOn(unembedding_.device());
  last_distribution_.reset();
  at::Tensor logits = decoder_.Logits(normed_[chunk], unembedding_, settings_.temperature);
  last_distribution_ = logits.log_softmax(1);
  at::Tensor scores = at::zeros({3, logits.size(0)}, logits.options());
  if (decoder_.ranks().size() > 1) scores[0].copy_(logits.amax(1) - last_distribution_.amax(1));
  scores[1].copy_(last_distribution_.gather(1, rows_[chunk]).squeeze(1));
  if (settings_.with_entropy)
    scores[2].sub_(at::exp_out(logits, last_distribution_).mul_(last_distribution_).sum(1));
  return scores;
}

at::Tensor TargetScores::Backward(const at::Tensor& logprob_gradient,
                                  const at::Tensor& unembedding_gradient,
                                  const at::Tensor& entropy_gradient) {
  const TraceSpan span("backward", "log-probs");
  // d log p(token) / d logit(v) = ([v = token] - p(v)) / temperature
  // d entropy / d logit(v) = -p(v) (log p(v) + entropy) / temperature
  const at::Tensor scale = (logprob_gradient / settings_.temperature).unsqueeze(1);
  const std::vector<at::Tensor> for_all = (-scale * own_log_mass_.exp()).split(chunk_rows_);
  std::vector<at::Tensor> entropy_scales;
  std::vector<at::Tensor> entropy_offsets;
  if (entropy_gradient.defined()) {
    entropy_scales = (-entropy_gradient.unsqueeze(1) / settings_.temperature * own_log_mass_.exp())
                         .split(chunk_rows_);
    entropy_offsets = (own_log_mass_ + entropy_.unsqueeze(1)).split(chunk_rows_);
  }
  const std::vector<at::Tensor> for_target =
      scale.masked_fill(targets_.foreign, 0).split(chunk_rows_);
  std::vector<at::Tensor> normed_gradients(normed_.size());
  for (size_t chunk = normed_.size(); chunk-- > 0;) {
    ReportProgressOn(unembedding_.device());
    at::Tensor distribution = std::exchange(last_distribution_, {});
    if (!distribution.defined())
      distribution =
          decoder_.Logits(normed_[chunk], unembedding_, settings_.temperature).log_softmax(1);
    const at::Tensor factor = entropy_scales.empty() ? for_all[chunk]
                                                     : (distribution + entropy_offsets[chunk])
                                                           .mul_(entropy_scales[chunk])
                                                           .add_(for_all[chunk]);
    const at::Tensor logit_gradient = distribution.exp_()
                                          .mul_(factor)
                                          .scatter_add_(1, rows_[chunk], for_target[chunk])
                                          .to(unembedding_.scalar_type());
    normed_gradients[chunk] = logit_gradient.mm(unembedding_);
    if (logit_gradient.scalar_type() == at::kFloat) {
      unembedding_gradient.addmm_(logit_gradient.t(), normed_[chunk]);
    } else {
      unembedding_gradient.add_(logit_gradient.t().mm(normed_[chunk]));
    }
  }
  return at::cat(normed_gradients);
}

}  // namespace rankherd
