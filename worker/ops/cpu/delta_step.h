// This file is the CPU's kernel for decoding with a gated delta net. It updates a state in place.
#pragma once

#include <algorithm>

#include "worker/ops/cpu/kernels.h"
#include "worker/ops/cpu/simd.h"

namespace rankherd::RANKHERD_ISA {

inline void DeltaStep(const DeltaHead& given) {
  // With a copy, the compiler knows that no store changes the arguments.
  const DeltaHead head = given;
  const int64_t width = head.value_dim;
  // This first holds what the state recalls for the key, and then the correction of that.
  float* const change = head.scratch;
  std::fill_n(change, width, 0.0F);
  std::fill_n(head.out, width, 0.0F);
  for (int64_t row = 0; row < head.key_dim; ++row) {
    const float* state = head.state + row * width;
    const float key = head.key[row];
    ForVectors(width, [&](int64_t i, int64_t n) {
      Store(change + i, Load(change + i, n) + key * Load(state + i, n), n);
    });
  }
  ForVectors(width, [&](int64_t i, int64_t n) {
    Store(change + i, (Load(head.value + i, n) - head.decay * Load(change + i, n)) * head.beta, n);
  });
  for (int64_t row = 0; row < head.key_dim; ++row) {
    float* state = head.state + row * width;
    const float key = head.key[row];
    const float query = head.query[row];
    ForVectors(width, [&](int64_t i, int64_t n) {
      const Vector next = head.decay * Load(state + i, n) + key * Load(change + i, n);
      Store(state + i, next, n);
      Store(head.out + i, Load(head.out + i, n) + query * next, n);
    });
  }
}

}  // namespace rankherd::RANKHERD_ISA
