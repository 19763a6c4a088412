// This file implements fault injection. A drill is a fault that the user has requested with
// --inject. Only the code that causes the fault knows of the drill, so it is detected like a real
// one.
#pragma once

#include "rankherd/wire/actor.pb.h"

namespace rankherd {

using Drills = google::protobuf::RepeatedPtrField<wire::Drill>;

// The out-of-memory drill allocates this many bytes, which is more than a machine can address.
inline constexpr int64_t kDrillAllocationBytes = int64_t{1} << 50;

// Returns whether `drills` asks this rank to inject a fault of this kind. If so, it logs that the
// fault is being injected.
bool BeginDrill(const Drills& drills, int rank, wire::Drill::Kind kind);

// Injects the faults that `drills` asks of this rank. Faults in a collective or a gradient are left
// out, because only the code that owns the collective or the gradient can inject them.
void RunDrills(const Drills& drills, int rank);

}  // namespace rankherd
