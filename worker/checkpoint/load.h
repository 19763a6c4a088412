// Reads a Hugging Face model folder into weights.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "rankherd/wire/model.pb.h"
#include "worker/memory/weights.h"

namespace rankherd {

// The model's folder on this node. A hub model that this node lacks is downloaded first.
absl::StatusOr<std::filesystem::path> LocalModelFolder(const wire::ModelSource& source);

inline at::ScalarType ComputeType(const wire::ModelSource& source) {
  return source.bf16() ? at::kBFloat16 : at::kFloat;
}

// Reads the slices that `weights` hold and nothing else, into place, through a small buffer.
absl::Status LoadInto(const Weights& weights, const std::filesystem::path& folder);

// The result has version 0.
absl::StatusOr<Weights> LoadWeights(const std::filesystem::path& folder, at::TensorOptions options,
                                    const Partition& partition = {}, int rank = 0);

}  // namespace rankherd
