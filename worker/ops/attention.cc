#include "worker/ops/attention.h"

#include "common/math.h"
#include "worker/ops/gpu/launch.h"

namespace rankherd {

void MergeAttention(const AttentionOutput& all, const at::Tensor& queries,
                    const AttentionOutput& more) {
  if (SuitsGpuKernels(all.output)) {
    return gpu::Launch(gpu::MergePass{gpu::Output(all.output), gpu::Output(all.lse.unsqueeze(2)),
                                      gpu::ListOf<int64_t>(queries), gpu::Input(more.output),
                                      gpu::Input(more.lse.unsqueeze(2))},
                       queries.size(0),
                       all.output.size(1) * DivideUp(all.output.size(2), gpu::kPack));
  }
  const at::Tensor before = all.lse.index_select(0, queries);
  const at::Tensor weight = (more.lse - before).sigmoid().unsqueeze(2);
  const at::Tensor merged =
      all.output.index_select(0, queries).to(at::kFloat).lerp_(more.output.to(at::kFloat), weight);
  all.output.index_copy_(0, queries, merged.to(all.output.scalar_type()));
  all.lse.index_copy_(0, queries, at::logaddexp(before, more.lse));
}

}  // namespace rankherd
