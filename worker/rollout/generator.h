// Batched generation with a KV cache.
#pragma once

#include <cstdint>
#include <functional>

#include "absl/status/statusor.h"
#include "rankherd/wire/actors.pb.h"
#include "worker/model/weights.h"
#include "worker/parallel/device_mesh.h"

namespace rankherd {

using OnFinished = std::function<void(const wire::Finished&)>;

// Decodes in waves whose cache fits `cache_bytes`; a wave has at least one sequence. Within a wave
// a prompt is computed once for all of its sequences, and a finished sequence leaves the batch.
// The cache is freed with its wave. The ranks of a tensor-parallel group have the same arguments.
absl::StatusOr<wire::GenerateReply> GenerateCompletions(const Weights& weights,
                                                        const DeviceMesh& mesh,
                                                        const wire::GenerateRequest& request,
                                                        int64_t cache_bytes,
                                                        const OnFinished& on_finished = {});

}  // namespace rankherd
