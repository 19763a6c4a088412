// This file lays out a model's LoRA adapters. The adapters of one block are a block of their own,
// so ZeRO, the optimizer, checkpoints and weight sync treat them like any other weights.
//
// An adapter adds scale * B * A to a matrix. B is split among tensor-parallel ranks as the matrix's
// rows are, and A as its columns are, so an adapter needs no collective of its own.
#pragma once

#include <vector>

#include "models/layout/block_builder.h"

namespace rankherd {

// Lists `projections` in the layout's `lora_targets`, and appends the adapters of those that the
// model's LoraConfig targets. `projections` must be sorted by block.
void LayOutAdapters(WeightLayout& layout, const std::vector<BlockBuilder::Projection>& projections);

}  // namespace rankherd
