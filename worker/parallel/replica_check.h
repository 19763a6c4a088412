// This file compares the weights of data-parallel replicas, which must have the same bits.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "models/layout/weight_layout.h"
#include "rankherd/wire/trained_model.pb.h"
#include "worker/parallel/device_mesh.h"

namespace rankherd {

// Compares `by_tensor`, which has a checksum for each tensor of `layout`, among the ranks of
// `replicas`. All of them must call this together, and all get the same result.
std::optional<wire::UpdateReply::Disagreement> CompareReplicas(
    const DeviceMesh& mesh, const ProcessGroup& replicas, const WeightLayout& layout,
    const std::vector<uint64_t>& by_tensor);

}  // namespace rankherd
