// RoleMemory estimates the memory of one role on one rank. Its public methods return bytes.
#pragma once

#include "job/estimate/memory_estimate.h"
#include "job/estimate/tower_memory.h"
#include "models/cache_plan.h"
#include "models/layout/weight_layout.h"

namespace rankherd {

class RoleMemory {
 public:
  RoleMemory(const v1::JobSpec& job, const ModelConfig& config, const RoleSpec& role, int rank,
             SlotKind slot);

  double Weights() const;
  double Gradients() const;
  double Optimizer() const;
  double Offloaded() const;
  double Snapshot() const;
  double Forward() const;
  double Train() const;
  double KvCache() const;
  double Generate() const;
  double Sampling() const;
  double Graphs() const;
  double Sync() const;

 private:
  struct MicroBatchSize;
  struct LayersMemory;
  struct RolloutShare;

  double Master() const;
  double Moments() const;
  double GradientStaging() const;
  bool HasLogits() const;
  double Hidden() const;
  // Returns the spec of the model's attention. It has no heads if no layer has attention.
  AttentionSpec Attention() const;
  double QueryWidth() const;
  double Block(size_t block) const;
  // Returns the number of elements in the embedding or the LM head, or 0 if this pipeline stage has
  // neither.
  double Embedding() const;
  // Returns the number of elements in this stage's largest layer block or experts block.
  double LayerBlock() const;
  double Elements(const Partition& partition) const;
  // Returns the bytes that ZeRO-3 has all-gathered at once: the embedding or the LM head, and
  // `beside` more elements. Returns 0 if the weights are not sharded.
  double Gathered(double beside) const;
  int64_t Samples(int64_t prompts) const;
  // Returns the most micro-batches that 1F1B has between their forward and backward passes.
  double InFlight(int64_t prompts) const;
  MicroBatchSize LargestMicroBatch(int64_t prompts) const;
  RolloutShare LargestRolloutShare() const;
  // Returns the bytes of one page of one layer's keys and values.
  double LayerPage() const;
  CacheLimits Limits() const;
  double HiddenStates(double tokens) const;
  LayersMemory Layers(const MicroBatchSize& batch) const;
  double KeptInputs(double tokens) const;
  TowerMemory Tower(double prompt_tokens) const;
  // Returns the bytes for one chunk of fp32 logits. In bf16, there is also the matmul's output or
  // the logits' gradient.
  double Logits(const MicroBatchSize& batch) const;

  const v1::JobSpec& job_;
  const Mesh mesh_;
  const int64_t token_budget_;
  const SlotKind slot_;
  const WeightLayout layout_;
  // The size in bytes of an element of the compute dtype: 2 for bf16, or 4 for fp32.
  const double element_bytes_;
  const CachePlan cache_;
};

}  // namespace rankherd
