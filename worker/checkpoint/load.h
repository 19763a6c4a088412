// This file loads weights from a Hugging Face model folder.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "rankherd/wire/model.pb.h"
#include "worker/memory/weights.h"

namespace rankherd {

// Returns the model's folder on this node. A hub model that this node lacks is downloaded first.
absl::StatusOr<std::filesystem::path> LocalModelFolder(const wire::ModelSource& source);

inline at::ScalarType ComputeType(const wire::ModelSource& source) {
  return source.bf16() ? at::kBFloat16 : at::kFloat;
}

inline Head HeadOf(const wire::ModelSource& source) { return static_cast<Head>(source.head()); }

// Returns the config of the model in `folder`, with the head, the adapters, the frozen parts and
// the RoPE of `source`.
absl::StatusOr<ModelConfig> ReadTrainedConfig(const std::filesystem::path& folder,
                                              const wire::ModelSource& source);

// Fills `weights` in place from `folder`. It reads only the slices that this rank holds, through a
// small staging buffer. Adapters, and a value head that the files lack, are left as they are.
absl::Status LoadInto(const Weights& weights, const std::filesystem::path& folder);
// Works like LoadInto(), for the frozen blocks alone.
absl::Status LoadFrozen(const Weights& weights, const std::filesystem::path& folder);

// Allocates and loads the weights that `rank` holds under `partition`. The result has version 0.
absl::StatusOr<Weights> LoadWeights(const std::filesystem::path& folder, at::TensorOptions options,
                                    const Partition& partition = {}, int rank = 0,
                                    const wire::ModelSource& source = {});

}  // namespace rankherd
