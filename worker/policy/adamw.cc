#include "worker/policy/adamw.h"

#include <cmath>
#include <utility>

#include "worker/model/device.h"

namespace rankherd {

double GradientNorm(const Weights& gradients) {
  std::vector<at::Tensor> norms;
  norms.reserve(gradients.blocks.size());
  // One fp32 sum over millions of squares would lose digits, so short rows are summed in double.
  for (const at::Tensor& block : gradients.blocks) {
    norms.push_back(at::linalg_vector_norm(block.view({-1, kBlockAlignment}), 2, 1));
  }
  return at::linalg_vector_norm(at::cat(norms).to(at::kDouble)).item<double>();
}

AdamW::AdamW(const Weights& weights, v1::JobSpec::Optimizer settings)
    : settings_(std::move(settings)),
      first_moments_(Weights::Zeros(weights.config, weights.options())),
      second_moments_(Weights::Zeros(weights.config, weights.options())),
      steps_(at::zeros({}, weights.options())) {}

wire::UpdateReply AdamW::Step(Weights& weights, Weights& gradients) {
  wire::UpdateReply reply;
  reply.set_grad_norm(GradientNorm(gradients));
  reply.set_skipped(!std::isfinite(reply.grad_norm()));
  if (reply.skipped()) return reply;

  if (const double scale = settings_.grad_clip() / (reply.grad_norm() + 1e-6); scale < 1) {
    at::_foreach_mul_(gradients.blocks, scale);
  }
  steps_.add_(1);
  for (size_t block = 0; block < weights.blocks.size(); ++block) {
    ReportProgressOn(steps_.device());
    at::_fused_adamw_({weights.blocks[block]}, {gradients.blocks[block]},
                      {first_moments_.blocks[block]}, {second_moments_.blocks[block]},
                      /*max_exp_avg_sqs=*/{}, {steps_}, settings_.lr(),
                      /*beta1=*/0.9, /*beta2=*/0.999, settings_.weight_decay(), /*eps=*/1e-8,
                      /*amsgrad=*/false, /*maximize=*/false);
  }
  return reply;
}

}  // namespace rankherd
