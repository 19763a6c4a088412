// Where tensor parallelism, and sequence parallelism on top of it, meet the model's arithmetic.
//
// Between its sublayers the model carries the *stream*: [tokens, hidden] on every rank, or with
// sequence parallelism each rank's even share of the tokens. A sublayer runs
//
//   stream -> Enter -> norm -> ColumnParallelLinear -> this rank's heads or MLP columns ->
//   RowParallelLinear -> stream
//
// Between Enter and RowParallelLinear, every gradient is one term of a sum over the ranks. So all
// weights that ranks have in common are treated alike: their gradients are added up, once for each
// update.
#pragma once

#include <string>

#include "worker/ops/matmul.h"
#include "worker/parallel/device_mesh.h"

namespace rankherd {

// All of it is differentiable. Labels name the collectives.
class TensorParallel {
 public:
  explicit TensorParallel(const DeviceMesh& mesh) : ranks_(mesh.tensor), sequence_(mesh.shape.sp) {}

  const ProcessGroup& ranks() const { return ranks_; }

  at::Tensor Enter(const at::Tensor& stream, const std::string& label) const;

  // A linear layer with this rank's rows of the weight, over all tokens.
  at::Tensor ColumnParallelLinear(const Operand& normed, const at::Tensor& weight,
                                  const at::Tensor& bias, const std::string& label) const;

  // A linear layer with this rank's columns of the weight, summed into the stream.
  at::Tensor RowParallelLinear(const Operand& x, const at::Tensor& weight, const at::Tensor& bias,
                               const std::string& label) const;

  // The sum of the ranks' terms, as a stream. It may overwrite `term`.
  at::Tensor Sum(const at::Tensor& term, const std::string& label) const;
  // The gradient of that term, from the stream's.
  at::Tensor Spread(const at::Tensor& gradient, const std::string& label) const;

  // Like Enter(), for some of the tokens, which all ranks then have.
  at::Tensor EnterRows(const at::Tensor& stream, const at::Tensor& rows,
                       const std::string& label) const;

  // For a sublayer that treats each token alone. After Enter(), every rank may take all tokens and
  // Sum() its term, or take its own share of them and join its result to the others'.
  at::Tensor AllTokens(const at::Tensor& entered, const std::string& label) const;
  at::Tensor OwnTokens(const at::Tensor& entered) const;
  at::Tensor JoinTokens(const at::Tensor& own, int64_t stream_rows, const std::string& label) const;

 private:
  // Without sequence parallelism: where the share of `rank` begins.
  int64_t FirstToken(int rank, int64_t tokens) const { return tokens * rank / ranks_.size(); }

  // All ranks' shares of the tokens.
  at::Tensor Gathered(const at::Tensor& share, const std::string& label) const;

  const ProcessGroup ranks_;
  const bool sequence_;
};

}  // namespace rankherd
