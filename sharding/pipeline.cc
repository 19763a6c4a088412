#include "sharding/pipeline.h"

#include <utility>

namespace rankherd {
namespace {

using StepKind = PipelineStep::Kind;

// Drops transfers to or from a stage that does not exist, and steps whose micro-batch is out of
// range.
std::vector<PipelineStep> Trimmed(std::vector<PipelineStep> steps, int stage, int stages,
                                  int micro_batches) {
  std::erase_if(steps, [&](const PipelineStep& step) {
    const auto [kind, micro_batch] = step;
    return micro_batch < 0 || micro_batch >= micro_batches ||
           (stage == 0 && (kind == StepKind::kReceiveHidden || kind == StepKind::kSendGradient)) ||
           (stage == stages - 1 &&
            (kind == StepKind::kSendHidden || kind == StepKind::kReceiveGradient));
  });
  return steps;
}

}  // namespace

std::vector<int> LayersOfStages(int64_t layers, int stages, const std::vector<int>& given) {
  if (!given.empty()) return given;
  std::vector<int> counts(stages, static_cast<int>(layers / stages));
  for (int spare = 0; spare < layers % stages; ++spare) ++counts[stages - 2 - spare];
  return counts;
}

std::vector<PipelineStep> ForwardSchedule(int stage, int stages, int micro_batches) {
  std::vector<PipelineStep> steps;
  for (int i = 0; i < micro_batches; ++i) {
    steps.insert(
        steps.end(),
        {{StepKind::kReceiveHidden, i}, {StepKind::kForward, i}, {StepKind::kSendHidden, i}});
  }
  return Trimmed(std::move(steps), stage, stages, micro_batches);
}

std::vector<PipelineStep> OneFOneBSchedule(int stage, int stages, int micro_batches) {
  const int warmup = stages - 1 - stage;
  std::vector<PipelineStep> steps = {{StepKind::kReceiveHidden, 0}};
  for (int back = -warmup; back < micro_batches; ++back) {
    // The previous stage sends its next hidden states before it receives a gradient, so this stage
    // must receive them before it sends the gradient.
    steps.insert(steps.end(), {{StepKind::kForward, back + warmup},
                               {StepKind::kSendHidden, back + warmup},
                               {StepKind::kReceiveGradient, back},
                               {StepKind::kBackward, back},
                               {StepKind::kReceiveHidden, back + warmup + 1},
                               {StepKind::kSendGradient, back}});
  }
  return Trimmed(std::move(steps), stage, stages, micro_batches);
}

}  // namespace rankherd
