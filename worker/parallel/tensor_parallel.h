// This file implements Megatron-style tensor parallelism, and sequence parallelism on top of it.
//
// Between sublayers the model carries the hidden states, `hidden`. Every rank has all of them,
// [tokens, hidden size], or with sequence parallelism an even share of the tokens. A sublayer runs:
//
//   hidden -> Enter -> norm -> ColumnParallelLinear -> this rank's heads or MLP columns
//          -> RowParallelLinear -> hidden
//
// Between Enter and RowParallelLinear, each rank's gradients are partial sums. So all weights that
// are replicated across the ranks are treated alike: their gradients are all-reduced once per
// update.
#pragma once

#include <string>

#include "worker/ops/matmul.h"
#include "worker/parallel/device_mesh.h"

namespace rankherd {

// The layers here are differentiable. A `label` names the collective in errors and traces.
class TensorParallel {
 public:
  explicit TensorParallel(const DeviceMesh& mesh) : ranks_(mesh.tensor), sequence_(mesh.shape.sp) {}

  const ProcessGroup& ranks() const { return ranks_; }

  // Marks the start of a sublayer. Forward is the identity. Without sequence parallelism, backward
  // all-reduces the gradient, as Megatron's `f` operator does.
  at::Tensor Enter(const at::Tensor& hidden, const std::string& label) const;
  bool SumsGradientOnEntry() const { return ranks_.size() > 1 && !sequence_; }

  // Applies this rank's output features (rows of the weight) to all tokens. With sequence
  // parallelism, it first all-gathers the tokens.
  at::Tensor ColumnParallelLinear(const Operand& normed, const at::Tensor& weight,
                                  const at::Tensor& bias, const Adapter& adapter,
                                  const std::string& label) const;

  // Applies this rank's input features (columns of the weight), and sums over the ranks with Sum().
  at::Tensor RowParallelLinear(const Operand& x, const at::Tensor& weight, const at::Tensor& bias,
                               const Adapter& adapter, const std::string& label) const;

  // Sums the ranks' partial results into hidden states, by an all-reduce, or by a reduce-scatter
  // with sequence parallelism. The function may overwrite `term`.
  at::Tensor Sum(const at::Tensor& term, const std::string& label) const;
  // Returns the gradient of Sum()'s `term`, given the gradient of its result.
  at::Tensor SumBackward(const at::Tensor& gradient, const std::string& label) const;

  // All-reduces a small tensor inside a sublayer. Each rank uses the sum for its own heads, so
  // backward all-reduces the gradient too.
  at::Tensor SumForAll(const at::Tensor& term, const std::string& label) const;

  // Works like Enter(), but returns only the tokens at `rows`. Every rank gets all of those tokens.
  at::Tensor EnterRows(const at::Tensor& hidden, const at::Tensor& rows,
                       const std::string& label) const;

  // These three are for a sublayer that treats each token independently, such as MoE. After
  // Enter(), each rank either takes AllTokens() and passes its partial result to Sum(), or takes
  // OwnTokens() and passes their complete result to JoinTokens().
  at::Tensor AllTokens(const at::Tensor& entered, const std::string& label) const;
  at::Tensor OwnTokens(const at::Tensor& entered) const;
  at::Tensor JoinTokens(const at::Tensor& own, int64_t hidden_rows, const std::string& label) const;
  // Returns the rows of OwnTokens() from a tensor that has a row for each of all ranks' tokens.
  at::Tensor ShareOf(const at::Tensor& all) const;

 private:
  // Returns the first token of the share of `rank`, when there is no sequence parallelism.
  int64_t FirstToken(int rank, int64_t tokens) const { return tokens * rank / ranks_.size(); }

  // All-gathers the ranks' shares of the tokens. Backward is a reduce-scatter.
  at::Tensor Gathered(const at::Tensor& share, const std::string& label) const;

  const ProcessGroup ranks_;
  const bool sequence_;
};

}  // namespace rankherd
