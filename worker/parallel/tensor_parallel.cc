#include "worker/parallel/tensor_parallel.h"

#include "worker/ops/pullback.h"

namespace rankherd {

at::Tensor TensorParallel::Enter(const at::Tensor& hidden, const std::string& label) const {
  if (!SumsGradientOnEntry()) return hidden;
  return WithPullback(hidden.detach(), {hidden}, [*this, label](const at::Tensor& gradient) {
    return std::vector{
        ranks_.AllReduce(gradient.clone(at::MemoryFormat::Contiguous), label + ".backward")};
  });
}

at::Tensor TensorParallel::Gathered(const at::Tensor& share, const std::string& label) const {
  return WithPullback(ranks_.AllGather(share.detach(), label), {share},
                      [*this, label](const at::Tensor& gradient) {
                        return std::vector{ranks_.ReduceScatter(gradient, label + ".backward")};
                      });
}

at::Tensor TensorParallel::ColumnParallelLinear(const Operand& normed, const at::Tensor& weight,
                                                const at::Tensor& bias, const Adapter& adapter,
                                                const std::string& label) const {
  if (!sequence_) return Linear(normed, weight, bias, adapter);
  // Backward all-gathers the tokens again, so that only this rank's share of them stays in memory.
  const auto recompute = [*this, share = normed.recompute, label] {
    return ranks_.AllGather(share(), label + ".again");
  };
  return Linear({Gathered(normed.value, label), recompute}, weight, bias, adapter);
}

at::Tensor TensorParallel::RowParallelLinear(const Operand& x, const at::Tensor& weight,
                                             const at::Tensor& bias, const Adapter& adapter,
                                             const std::string& label) const {
  return Sum(Linear(x, weight, ranks_.rank() == 0 ? bias : at::Tensor(), adapter), label);
}

at::Tensor TensorParallel::Sum(const at::Tensor& term, const std::string& label) const {
  if (ranks_.size() == 1) return term;
  return WithPullback(sequence_ ? ranks_.ReduceScatter(term.detach(), label)
                                : ranks_.AllReduce(term.detach(), label),
                      {term}, [*this, label](const at::Tensor& gradient) {
                        return std::vector{SumBackward(gradient, label)};
                      });
}

at::Tensor TensorParallel::SumBackward(const at::Tensor& gradient, const std::string& label) const {
  return sequence_ ? ranks_.AllGather(gradient, label + ".backward") : gradient;
}

at::Tensor TensorParallel::SumForAll(const at::Tensor& term, const std::string& label) const {
  if (ranks_.size() == 1) return term;
  const auto sum = [*this](const at::Tensor& x, const std::string& name) {
    return ranks_.AllReduce(x.clone(at::MemoryFormat::Contiguous), name);
  };
  return WithPullback(sum(Detached(term), label), {term}, [sum, label](const at::Tensor& gradient) {
    return std::vector{sum(gradient, label + ".backward")};
  });
}

at::Tensor TensorParallel::EnterRows(const at::Tensor& hidden, const at::Tensor& rows,
                                     const std::string& label) const {
  if (!sequence_) return Enter(hidden.index_select(0, rows), label);
  return Gathered(hidden, label).index_select(0, rows);
}

at::Tensor TensorParallel::AllTokens(const at::Tensor& entered, const std::string& label) const {
  return sequence_ ? Gathered(entered, label) : entered;
}

at::Tensor TensorParallel::OwnTokens(const at::Tensor& entered) const {
  return ranks_.size() == 1 || sequence_ ? entered : ShareOf(entered);
}

at::Tensor TensorParallel::ShareOf(const at::Tensor& all) const {
  return all.slice(0, FirstToken(ranks_.rank(), all.size(0)),
                   FirstToken(ranks_.rank() + 1, all.size(0)));
}

at::Tensor TensorParallel::JoinTokens(const at::Tensor& own, int64_t hidden_rows,
                                      const std::string& label) const {
  if (ranks_.size() == 1 || sequence_) return own;
  const int64_t first = FirstToken(ranks_.rank(), hidden_rows);
  return Sum(
      own.new_zeros({hidden_rows, own.size(1)}).slice_scatter(own, 0, first, first + own.size(0)),
      label);
}

}  // namespace rankherd
