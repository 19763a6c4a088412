// This file defines the kernel tables of the instruction set that it is compiled for.
#include "worker/ops/cpu/blocked_matmul.h"
#include "worker/ops/cpu/delta_step.h"
#include "worker/ops/cpu/dense_attention.h"
#include "worker/ops/cpu/kernels.h"
#include "worker/ops/cpu/paged_heads.h"
#include "worker/ops/cpu/row_kernels.h"
#include "worker/ops/cpu/skinny_matmul.h"

namespace rankherd::RANKHERD_ISA {

template <class T>
constexpr CpuKernels kTable = {
    .matmul = Matmul<T>,
    .matmul_in_blocks = MatmulInBlocks,
    .attend = Attend<T>,
    .attend_forward = AttendForward,
    .attend_backward = AttendBackward,
    .delta_step = DeltaStep,
    .norm = Norm<T>,
    .norm_backward = NormBackward<T>,
    .swiglu = Glu<T, false>,
    .swiglu_backward = GluBackward<T, false>,
    .geglu = Glu<T, true>,
    .geglu_backward = GluBackward<T, true>,
    .rotate = Rotate<T>,
    .summarize = Summarize,
    .weigh = Weigh,
    .threshold = Threshold,
};

const InstructionSet kKernels = {.fp32 = kTable<float>, .bf16 = kTable<Bf16>};

}  // namespace rankherd::RANKHERD_ISA
