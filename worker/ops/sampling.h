// This file samples one token from each row of logits.
#pragma once

#include <span>

#include "collectives/torch.h"
#include "worker/ops/draw_settings.h"

namespace rankherd {

// Returns the settings as a tensor on the host, with one row for each.
at::Tensor ToSettingsTensor(std::span<const DrawSettings> settings);

// Returns each row's token and its log-prob, as [rows, 2] in f64, and may overwrite `logits`, which
// are [rows, vocab] in fp32. `settings` must be on their device.
//
// It applies the temperature, top-k, top-p and min-p in that order, and inverts the row's CDF at
// its uniform number. So a row's token does not depend on any other row. Tokens that tie with the
// last token kept are kept too. Greedy decoding takes the first of the largest logits, as
// transformers does. The log-prob ignores the filters, and is not finite if the row has a NaN or
// +infinity.
//
// Only the GPU kernel can be captured in a CUDA graph, because ATen reads the settings on the host.
at::Tensor SampleTokens(const at::Tensor& logits, const at::Tensor& settings);

}  // namespace rankherd
