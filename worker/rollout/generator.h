// This file generates completions, with continuous batching over a paged KV cache.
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
  // The size of the KV cache, which is freed on return. It is exceeded only if the longest sequence
  // would not fit alone.
  int64_t cache_bytes = 0;
  // Whether to decode with CUDA graphs.
  bool graphs = false;
  // The number of tokens in a page of the KV cache. If this is unset, the device's default is used.
  std::optional<int64_t> page_tokens = {};
  std::function<void(const wire::Finished&)> on_finished = {};
};

// Generates a completion for each sequence of `request`. All ranks of a tensor-parallel group must
// pass the same request and cache size.
absl::StatusOr<wire::GenerateReply> GenerateCompletions(const Weights& weights,
                                                        const DeviceMesh& mesh,
                                                        const wire::GenerateRequest& request,
                                                        const GenerateOptions& options);

}  // namespace rankherd
