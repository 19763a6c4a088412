#include "worker/executor/executor.h"

#include <c10/core/AutogradState.h>

#include <memory>

#include "sharding/pipeline.h"
#include "worker/executor/stage_pass.h"

namespace rankherd {
namespace {

// Runs this stage's pipeline schedule. A micro-batch's StagePass is created at its first step and
// destroyed after its last, which frees its activations.
std::vector<at::Tensor> RunSchedule(const Weights& weights, const DeviceMesh& mesh,
                                    const MicroBatches& batches, const Pixels& pixels,
                                    double temperature, const StagePass::BackwardState* backward) {
  const std::vector<PipelineStep> steps =
      (backward != nullptr ? OneFOneBSchedule : ForwardSchedule)(weights.layout->stage(),
                                                                 mesh.shape.pp, batches.size());
  std::vector<int> steps_left(batches.size());
  for (const PipelineStep& step : steps) ++steps_left[step.micro_batch];

  std::vector<std::unique_ptr<StagePass>> passes(batches.size());
  std::vector<at::Tensor> logprobs;
  for (const PipelineStep& step : steps) {
    std::unique_ptr<StagePass>& pass = passes[step.micro_batch];
    if (pass == nullptr) {
      pass = std::make_unique<StagePass>(weights, mesh, batches[step.micro_batch], pixels,
                                         temperature, backward);
    }
    pass->RunStep(step);
    if (--steps_left[step.micro_batch] > 0) continue;
    if (pass->logprobs().defined()) logprobs.push_back(pass->logprobs());
    pass.reset();
  }
  return logprobs;
}

}  // namespace

wire::LogProbs ReportLogProbs(const DeviceMesh& mesh, at::TensorList by_micro_batch) {
  mesh.Settle();
  wire::LogProbs logprobs;
  if (mesh.tensor.rank() > 0 || by_micro_batch.empty()) return logprobs;
  const at::Tensor host = at::cat(by_micro_batch).cpu();
  const float* first = host.const_data_ptr<float>();
  logprobs.mutable_values()->Add(first, first + host.numel());
  return logprobs;
}

wire::LogProbs ComputeLogProbs(const Weights& weights, const DeviceMesh& mesh,
                               const wire::LogProbsRequest& request) {
  return ReportLogProbs(mesh, RunSchedule(weights, mesh, request.micro_batches(), request.pixels(),
                                          request.temperature(), /*backward=*/nullptr));
}

std::vector<at::Tensor> ForwardAndBackward(const Weights& weights, const DeviceMesh& mesh,
                                           const MicroBatches& batches, const Pixels& pixels,
                                           const BackwardPass& pass, GradientSum& gradients) {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  const StagePass::BackwardState backward = {pass, gradients};
  if (pass.accumulate) {
    gradients.Resume(batches.size());
  } else {
    gradients.Reset(batches.size());
  }
  std::vector<at::Tensor> logprobs =
      RunSchedule(weights, mesh, batches, pixels, pass.temperature, &backward);
  gradients.Finish();
  return logprobs;
}

}  // namespace rankherd
