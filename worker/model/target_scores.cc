#include "worker/model/target_scores.h"

#include <algorithm>
#include <utility>

#include "worker/model/decoder.h"
#include "worker/model/device.h"

namespace rankherd {

TargetScores::TargetScores(const at::Tensor& normed, at::Tensor unembedding,
                           const at::Tensor& tokens, double temperature, int64_t chunk_elements)
    : unembedding_(std::move(unembedding)),
      temperature_(temperature),
      chunk_rows_(std::max<int64_t>(1, chunk_elements / unembedding_.size(0))),
      normed_(normed.detach().split(chunk_rows_)),
      tokens_(tokens.unsqueeze(1).split(chunk_rows_)) {
  std::vector<at::Tensor> picked;
  for (size_t chunk = 0; chunk < normed_.size(); ++chunk) {
    ReportProgressOn(unembedding_.device());
    last_distribution_.reset();
    last_distribution_ = VocabularyLogProbs(normed_[chunk], unembedding_, temperature_);
    picked.push_back(last_distribution_.gather(1, tokens_[chunk]));
  }
  logprobs_ = at::cat(picked).squeeze(1);
}

at::Tensor TargetScores::Backward(const at::Tensor& logprob_gradient,
                                  const at::Tensor& unembedding_gradient) {
  const std::vector<at::Tensor> scales =
      (logprob_gradient / temperature_).unsqueeze(1).split(chunk_rows_);
  std::vector<at::Tensor> normed_gradients(normed_.size());
  for (size_t chunk = normed_.size(); chunk-- > 0;) {
    ReportProgressOn(unembedding_.device());
    at::Tensor distribution = std::exchange(last_distribution_, {});
    if (!distribution.defined())
      distribution = VocabularyLogProbs(normed_[chunk], unembedding_, temperature_);
    // d log p(token) / d logit(v) = ([v = token] - p(v)) / temperature
    const at::Tensor logit_gradient = distribution.exp_()
                                          .mul_(-scales[chunk])
                                          .scatter_add_(1, tokens_[chunk], scales[chunk])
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
