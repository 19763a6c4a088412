// This file operates on a micro-batch's fields by the axes that batch.proto declares for them. An
// axis is never guessed from a field's size.
#pragma once

#include <span>

#include "absl/status/status.h"
#include "rankherd/wire/batch.pb.h"

namespace rankherd {

// Returns OUT_OF_RANGE unless each field has the size that its declared axes imply.
absl::Status CheckAxes(const wire::MicroBatch& batch);

inline constexpr int kPadding = -1;

// Returns a copy of `batch` in which each field that has `axis` keeps the entries at `indices`, as
// torch.index_select does. The index kPadding yields zeros. Values that are themselves indices,
// such as target_positions, are not renumbered.
wire::MicroBatch SelectAlong(wire::Axis axis, const wire::MicroBatch& batch,
                             std::span<const int> indices);

}  // namespace rankherd
