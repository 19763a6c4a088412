// Generation, with continuous batching over a paged KV cache.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "absl/status/statusor.h"
#include "rankherd/wire/rollout.pb.h"
#include "worker/memory/weights.h"
#include "worker/parallel/device_mesh.h"

namespace rankherd {

struct GenerateOptions {
  // Exceeded only as far as the longest sequence alone needs. The cache is freed on return.
  int64_t cache_bytes = 0;
  // Decode by CUDA graphs.
  bool graphs = false;
  // Unset: what suits the device.
  std::optional<int64_t> page_tokens = {};
  std::function<void(const wire::Finished&)> on_finished = {};
};

// The ranks of a tensor-parallel group have the same arguments.
absl::StatusOr<wire::GenerateReply> GenerateCompletions(const Weights& weights,
                                                        const DeviceMesh& mesh,
                                                        const wire::GenerateRequest& request,
                                                        const GenerateOptions& options);

}  // namespace rankherd
