// This file decodes with a gated delta net: each sequence takes one token, and its state is updated
// in place. Nothing here is differentiable, and a CUDA graph can capture all of it.
#pragma once

#include "worker/ops/delta_inputs.h"

namespace rankherd {

// Token i of `inputs` continues the state in `slots[i]`. Only rows that pad the batch may share a
// slot. Returns [tokens, key heads, group * value_dim].
at::Tensor StepStates(const DeltaInputs& inputs, const CachedState& cache, const at::Tensor& slots);

// This is the recurrence alone, for terms with one token in each window. It returns [windows, value
// heads, value_dim] in fp32.
at::Tensor StepMatrices(const DeltaTerms& terms, const at::Tensor& matrices,
                        const at::Tensor& slots);

}  // namespace rankherd
