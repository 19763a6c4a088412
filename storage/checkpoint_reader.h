// CheckpointReader reads any slice of a tensor from a checkpoint, whichever parallel layout wrote
// it.
#pragma once

#include <array>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "common/file.h"
#include "models/layout/weight_layout.h"
#include "rankherd/stored/checkpoint.pb.h"
#include "storage/trained_model.h"

namespace rankherd {

// The states that a checkpoint stores for each weight, in the order of Piece::offsets. The last two
// are AdamW's moments.
inline constexpr std::array<std::string_view, 3> kSavedStates = {"weights", "exp_avg",
                                                                 "exp_avg_sq"};

// CheckpointReader does not verify checksums. Call VerifyFile() on the files first.
class CheckpointReader {
 public:
  // `files` are those of one role, and must outlive the reader.
  CheckpointReader(fs::path folder,
                   const google::protobuf::RepeatedPtrField<stored::CheckpointFile>& files);

  // Reads the slices `packed` of `layout`'s tensors into `values`, at the slices' offsets, and
  // reads no other bytes. `state` is an index into kSavedStates. Returns DATA_LOSS if the
  // checkpoint does not cover a slice.
  absl::Status Read(size_t state, const WeightLayout& layout, std::span<const Slice> packed,
                    std::span<float> values) const;

 private:
  struct Source {
    const stored::CheckpointFile* file;
    const stored::Piece* piece;
  };

  const fs::path folder_;
  std::map<std::string, std::vector<Source>, std::less<>> by_tensor_;
};

// Verifies the files of the checkpoint in `plan.descriptions`, and exports its weights.
absl::Status ExportCheckpoint(const stored::Checkpoint& manifest, const ExportPlan& plan);

}  // namespace rankherd
