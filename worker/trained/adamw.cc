#include "worker/trained/adamw.h"

#include <algorithm>
#include <utility>

#include "worker/memory/device.h"

namespace rankherd {
namespace {

Weights NewMoments(const Weights& weights, HostMemory* host) {
  return host != nullptr ? host->Zeros(*weights.layout, at::kFloat, /*pin=*/false)
                         : Weights::Zeros(*weights.layout, weights.options());
}

}  // namespace

AdamW::AdamW(const Weights& weights, wire::AdamWSettings settings, HostMemory* host,
             at::Device gradient_device)
    : settings_(std::move(settings)),
      first_moments_(NewMoments(weights, host)),
      second_moments_(NewMoments(weights, host)),
      steps_(at::zeros({}, weights.options())) {
  if (host == nullptr || gradient_device.is_cpu()) return;
  const at::Tensor& largest =
      *std::ranges::max_element(first_moments_.blocks, {}, &at::Tensor::numel);
  staging_ = host->Zeros(largest.numel(), at::kFloat);
}

void AdamW::Step(Weights& weights, Weights& gradients, double norm, double lr) {
  if (const double scale = settings_.grad_clip() / (norm + 1e-6); scale < 1) {
    at::_foreach_mul_(gradients.blocks, scale);
  }
  const bool has_betas = settings_.betas_size() == 2;
  const double beta1 = has_betas ? settings_.betas(0) : 0.9;
  const double beta2 = has_betas ? settings_.betas(1) : 0.999;
  const double eps = settings_.has_eps() ? settings_.eps() : 1e-8;
  steps_.add_(1);
  for (size_t block = 0; block < weights.blocks.size(); ++block) {
    if (!first_moments_.layout->Holds(block)) continue;
    ReportProgressOn(steps_.device());
    at::Tensor gradient = gradients.blocks[block];
    if (staging_.defined()) gradient = staging_.narrow(0, 0, gradient.numel()).copy_(gradient);
    at::_fused_adamw_({weights.blocks[block]}, {gradient}, {first_moments_.blocks[block]},
                      {second_moments_.blocks[block]},
                      /*max_exp_avg_sqs=*/{}, {steps_}, lr, beta1, beta2, settings_.weight_decay(),
                      eps,
                      /*amsgrad=*/false, /*maximize=*/false);
  }
}

}  // namespace rankherd
