// WeightChecksums notices if weights change while nothing should write to them. Taking or checking
// the checksums reads each weight once, on the weights' own device.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "worker/memory/weights.h"

namespace rankherd {

// A checksum is a sum of 8-byte words, so it changes with any single word. `weights` must have the
// same layout in every call.
class WeightChecksums {
 public:
  explicit WeightChecksums(const Weights& weights);

  // Returns SILENT_CORRUPTION, with the first tensor that has changed.
  absl::Status Verify(const Weights& weights) const;

  // Returns the checksum that this rank's part of `block` has in a snapshot.
  uint64_t OfOwnShard(size_t block) const;
  // Adds each checksum to the entry of its tensor, for the blocks that the ranks of a replica group
  // all hold whole. `experts` chooses between the blocks of experts and all others.
  void AddReplicated(bool experts, std::vector<uint64_t>& by_tensor) const;

 private:
  // A Segment is a range of a block's buffer that lies within one tensor and one rank's shard.
  struct Segment {
    int tensor;
    int64_t first;
    int64_t elements;
    bool in_own_shard;
  };

  std::vector<uint64_t> SumsOf(const Weights& weights) const;
  size_t BlockOf(const Segment& segment) const {
    return layout_->tensors[segment.tensor].slice.buffer;
  }

  std::shared_ptr<const WeightLayout> layout_;
  std::vector<Segment> segments_;
  std::vector<uint64_t> sums_;
};

// Returns the error for weights that no longer have their checksum.
absl::Status WeightsChanged(std::string_view tensor);

// Changes one of the weights by a finite amount, for a drill.
void CorruptOneWeight(const Weights& weights);

}  // namespace rankherd
