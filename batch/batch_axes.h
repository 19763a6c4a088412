// Operations on a micro-batch's fields by the axes that batch.proto declares, never by their sizes.
#pragma once

#include <span>

#include "absl/status/status.h"
#include "rankherd/wire/batch.pb.h"

namespace rankherd {

// Whether each field has the size that its axes give it.
absl::Status CheckAxes(const wire::MicroBatch& batch);

inline constexpr int kPadding = -1;

// In every field with that axis, takes the entries at `indices` along it; kPadding gives zeros.
// Values that are themselves indices are left as they are.
wire::MicroBatch SelectAlong(wire::Axis axis, const wire::MicroBatch& batch,
                             std::span<const int> indices);

}  // namespace rankherd
