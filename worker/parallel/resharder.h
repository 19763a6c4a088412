// Resharder moves slices of weights between ranks, from one sharding to another, in all-to-alls of
// a bounded size.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "models/layout/route.h"
#include "worker/parallel/process_group.h"

namespace rankherd {

// The constructor and all methods are collective over the group. A member that only sends passes an
// empty `to`, and a member that only receives passes an empty `from`.
class Resharder {
 public:
  using Buffers = std::span<const at::Tensor>;

  // `options` gives the device and dtype of both the source and the destination buffers.
  Resharder(ProcessGroup group, Route route, at::TensorOptions options, int64_t bucket_bytes);

  void Move(Buffers from, Buffers to, std::string_view label) const;

  // Returns the checksum of everything that Move() will bring to this member, as computed by the
  // senders.
  int64_t ExpectedDigest(Buffers from) const;

 private:
  // Returns the slices to transfer in `round`. Each round carries the same fraction of the data
  // between every pair of ranks.
  std::vector<std::vector<Slice>> InRound(const std::vector<std::vector<Slice>>& by_peer,
                                          int64_t round) const;

  const ProcessGroup group_;
  const Route route_;
  const at::TensorOptions options_;
  int64_t rounds_ = 0;
};

}  // namespace rankherd
