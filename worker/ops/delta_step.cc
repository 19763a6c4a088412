#include "worker/ops/delta_step.h"

#include "worker/ops/gpu/launch.h"
#include "worker/ops/rows.h"

namespace rankherd {
namespace {

// The query and key are [rows, key heads, key_dim], the value is [rows, value heads, value_dim],
// and the gates are [rows, value heads]. All are contiguous.
struct StepTerms {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor beta;
  at::Tensor decay;
};

at::Tensor StepOnCpu(const CpuKernels& kernels, const StepTerms& in, const at::Tensor& matrices,
                     const at::Tensor& slots) {
  at::Tensor out = EmptyAs(in.value);
  const int64_t heads = in.value.size(1);
  const int64_t group = heads / in.key.size(1);
  const int64_t key_dim = in.key.size(2);
  const int64_t value_dim = in.value.size(2);
  const ThreadScratch scratch(value_dim);
  // A thread takes all rows of a head, since the rows that pad a batch share their slot.
  InParallel(heads, out.size(0) * key_dim * value_dim, [&](int64_t first, int64_t end) {
    for (int64_t head = first; head < end; ++head) {
      for (int64_t row = 0; row < out.size(0); ++row) {
        const int64_t item = row * heads + head;
        kernels.delta_step({.state = matrices.data_ptr<float>() + head * matrices.stride(0) +
                                     slots.const_data_ptr<int64_t>()[row] * matrices.stride(1),
                            .query = in.query.const_data_ptr<float>() + item / group * key_dim,
                            .key = in.key.const_data_ptr<float>() + item / group * key_dim,
                            .value = in.value.const_data_ptr<float>() + item * value_dim,
                            .beta = in.beta.const_data_ptr<float>()[item],
                            .decay = in.decay.const_data_ptr<float>()[item],
                            .key_dim = key_dim,
                            .value_dim = value_dim,
                            .out = out.data_ptr<float>() + item * value_dim,
                            .scratch = scratch.own()});
      }
    }
  });
  return out;
}

at::Tensor StepByAten(const StepTerms& in, const at::Tensor& matrices, const at::Tensor& slots) {
  const auto column = [&](const at::Tensor& x) {
    return x.repeat_interleave(in.value.size(1) / x.size(1), 1).unsqueeze(3);
  };
  const at::Tensor key = column(in.key);
  const at::Tensor own =
      matrices.index_select(1, slots).transpose(0, 1).mul_(in.decay.unsqueeze(2).unsqueeze(3));
  const at::Tensor change = (in.value - (own * key).sum(2)) * in.beta.unsqueeze(2);
  own.addcmul_(key, change.unsqueeze(2));
  matrices.index_copy_(1, slots, own.transpose(0, 1));
  return (own * column(in.query)).sum(2);
}

}  // namespace

at::Tensor StepMatrices(const DeltaTerms& terms, const at::Tensor& matrices,
                        const at::Tensor& slots) {
  const StepTerms in = {terms.query.squeeze(1).contiguous(), terms.key.squeeze(1).contiguous(),
                        terms.value.flatten(1, 3).contiguous(), terms.beta.flatten(1).contiguous(),
                        terms.log_decay.exp().flatten(1).contiguous()};
  if (SuitsGpuKernels(matrices)) {
    at::Tensor out = EmptyAs(in.value);
    gpu::Launch(gpu::DeltaStep{gpu::Output(matrices.flatten(0, 1)), gpu::ListOf<int64_t>(slots),
                               gpu::Input(in.query), gpu::Input(in.key), gpu::Input(in.value),
                               gpu::Input(in.beta), gpu::Input(in.decay), gpu::Output(out)},
                out.size(0) * out.size(1), out.size(2));
    return out;
  }
  const CpuKernels* kernels = CpuKernelsFor(matrices);
  return kernels != nullptr ? StepOnCpu(*kernels, in, matrices, slots)
                            : StepByAten(in, matrices, slots);
}

at::Tensor StepStates(const DeltaInputs& inputs, const CachedState& cache,
                      const at::Tensor& slots) {
  const at::Tensor windows =
      at::cat({cache.history.index_select(0, slots), inputs.tokens.unsqueeze(1)}, 1);
  cache.history.index_copy_(0, slots, windows.slice(1, 1));
  return StepMatrices(TermsOf(inputs, windows), cache.matrices, slots)
      .to(inputs.tokens.scalar_type())
      .reshape({slots.size(0), inputs.heads(), -1});
}

}  // namespace rankherd
