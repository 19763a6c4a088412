// Reads any slice out of a checkpoint, whatever layout wrote it.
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

namespace rankherd {

// What a checkpoint has for each weight, in the order of Piece::offsets.
inline constexpr std::array<std::string_view, 3> kSavedStates = {"weights", "exp_avg",
                                                                 "exp_avg_sq"};

// It trusts the files; see VerifyFile().
class CheckpointReader {
 public:
  // `manifest` must outlive it.
  CheckpointReader(fs::path folder, const stored::Checkpoint& manifest);

  // Fills `values` with `packed` slices of `layout`'s tensors, and reads nothing else.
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

// Verifies the checkpoint, and writes its weights as a Hugging Face folder.
absl::Status ExportCheckpoint(const fs::path& checkpoint, const fs::path& target);

}  // namespace rankherd
