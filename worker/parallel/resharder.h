// Moves slices along a route, a bucket at a time.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "models/layout/route.h"
#include "worker/parallel/process_group.h"

namespace rankherd {

// All of it is for the whole group together. A member that only sends has no `to`, and one that
// only receives no `from`.
class Resharder {
 public:
  using Buffers = std::span<const at::Tensor>;

  // `options` are those of the buffers at both ends.
  Resharder(ProcessGroup group, Route route, at::TensorOptions options, int64_t bucket_bytes);

  void Move(Buffers from, Buffers to, std::string_view label) const;

  // The digest of all that Move() is to bring this member, as its senders hold it.
  int64_t ExpectedDigest(Buffers from) const;

 private:
  // A round takes the same fraction of what passes between each pair.
  std::vector<std::vector<Slice>> InRound(const std::vector<std::vector<Slice>>& by_peer,
                                          int64_t round) const;

  const ProcessGroup group_;
  const Route route_;
  const at::TensorOptions options_;
  int64_t rounds_ = 0;
};

}  // namespace rankherd
