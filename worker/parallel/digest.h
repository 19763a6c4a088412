// This file computes a checksum of weights that does not depend on how they are sharded.
#pragma once

#include <span>

#include "absl/status/status.h"
#include "collectives/torch.h"
#include "sharding/slice.h"

namespace rankherd {

// Returns the checksum of `slices` as an int64 scalar on `device`, which must be the device of
// `buffers`. It is the sum, modulo 2^64, of each element's bits times a factor derived from the
// element's tensor, row and column. So the digests of shards add up to the digest of the whole.
at::Tensor DigestOf(std::span<const at::Tensor> buffers, std::span<const Slice> slices,
                    at::Device device);

// Returns the error for weights whose checksum on arrival differs from the sender's.
absl::Status DamagedInTransit();

}  // namespace rankherd
