// A checksum of weights that does not depend on their layout.
#pragma once

#include <span>

#include "absl/status/status.h"
#include "collectives/torch.h"
#include "sharding/slice.h"

namespace rankherd {

// The sum, modulo 2^64, of each element's bits times a number that its tensor, row and column give.
// So the digests of parts add up to that of the whole. An i64 scalar on `device`, which is the
// buffers'.
at::Tensor DigestOf(std::span<const at::Tensor> buffers, std::span<const Slice> slices,
                    at::Device device);

// The error for weights whose checksum on arrival is not the one that their sender found.
absl::Status DamagedInTransit();

}  // namespace rankherd
