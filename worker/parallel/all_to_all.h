// This file has the differentiable all-to-all, which expert and context parallelism use.
#pragma once

#include <string>
#include <vector>

#include "worker/ops/pullback.h"
#include "worker/parallel/process_group.h"

namespace rankherd {

// Works like ProcessGroup::AllToAll(). `sent` and `received` count the elements for and from each
// rank, and the result has one axis.
inline at::Tensor AllToAll(const ProcessGroup& ranks, const at::Tensor& outgoing,
                           const std::vector<int64_t>& sent, const std::vector<int64_t>& received,
                           const std::string& label) {
  const auto pullback = [=, sizes = outgoing.sizes().vec()](const at::Tensor& gradient) {
    return std::vector{
        ranks.AllToAll(gradient.contiguous(), received, sent, label + ".backward").view(sizes)};
  };
  return WithPullback(ranks.AllToAll(Detached(outgoing).contiguous(), sent, received, label),
                      {outgoing}, pullback);
}

}  // namespace rankherd
