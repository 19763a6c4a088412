// Which layers each stage of a pipeline has, and the order of its work.
#pragma once

#include <cstdint>
#include <vector>

namespace rankherd {

// By stage. `given` is returned unless it is empty. Layers that are left over go to the stages
// before the last, from the back: the last has the logits, and the first the most in flight.
std::vector<int> LayersOfStages(int64_t layers, int stages, const std::vector<int>& given = {});

struct PipelineStep {
  enum class Kind : uint8_t {
    kReceiveStream,
    kForward,
    kSendStream,
    kReceiveGradient,
    kBackward,
    kSendGradient,
  };

  Kind kind;
  int micro_batch;
};

// Neighbours reach their transfers in the same order. So neither schedule can deadlock, even where
// a send blocks until it is received, as NCCL's does on its stream.
std::vector<PipelineStep> ForwardSchedule(int stage, int stages, int micro_batches);

// One forward, one backward: a stage has at most `stages - stage` micro-batches in flight.
std::vector<PipelineStep> TrainingSchedule(int stage, int stages, int micro_batches);

// With fewer, stages would mostly wait for each other.
constexpr int MicroBatchesToFill(int stages) { return stages > 1 ? 2 * stages : 1; }

}  // namespace rankherd
