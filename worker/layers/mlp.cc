// This file computes a gated MLP.
#include "worker/layers/sublayer.h"

namespace rankherd {

at::Tensor Forward(const MlpSpec& spec, const Sublayer& own, const Operand& normed) {
  const at::Tensor gate_up =
      own.ColumnParallel(normed, Param::kGateUp, Param::kGateUpBias, ".gate_up");
  const bool is_silu = spec.activation == MlpSpec::Activation::kSilu;
  return own.RowParallel(is_silu ? Swiglu(gate_up) : Geglu(gate_up), Param::kDown, Param::kDownBias,
                         ".down");
}

}  // namespace rankherd
