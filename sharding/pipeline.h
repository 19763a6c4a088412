// This file assigns layers to pipeline stages, and orders each stage's work (the 1F1B schedule).
#pragma once

#include <cstdint>
#include <vector>

namespace rankherd {

// Returns the number of layers in each stage, which is `given` unless that is empty. Otherwise the
// layers are split evenly, and the remainder goes to the stages before the last, from back to
// front. The last stage also computes the logits, and the first keeps the most activations.
std::vector<int> LayersOfStages(int64_t layers, int stages, const std::vector<int>& given = {});

struct PipelineStep {
  enum class Kind : uint8_t {
    kReceiveHidden,
    kForward,
    kSendHidden,
    kReceiveGradient,
    kBackward,
    kSendGradient,
  };

  Kind kind;
  int micro_batch;
};

// Returns the steps that `stage` runs in a forward-only pass.
//
// In this schedule and in 1F1B, neighbouring stages reach their transfers in the same order. So
// neither can deadlock, even if a send blocks until it is received, as NCCL's does on its stream.
std::vector<PipelineStep> ForwardSchedule(int stage, int stages, int micro_batches);

// Returns the steps that `stage` runs in the 1F1B (one forward, one backward) training schedule. A
// stage has at most `stages - stage` micro-batches between their forward and backward passes.
std::vector<PipelineStep> OneFOneBSchedule(int stage, int stages, int micro_batches);

// Returns the number of micro-batches to aim for. With fewer, the pipeline bubble dominates.
constexpr int MicroBatchesToFill(int stages) { return stages > 1 ? 2 * stages : 1; }

}  // namespace rankherd
