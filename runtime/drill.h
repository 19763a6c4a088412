// Faults that a user has asked for with --inject. Only the code that causes one ever sees a drill.
#pragma once

#include "rankherd/wire/actor.pb.h"

namespace rankherd {

using Drills = google::protobuf::RepeatedPtrField<wire::Drill>;

// More than a machine can address.
inline constexpr int64_t kDrillAllocationBytes = int64_t{1} << 50;

// Whether this rank is to cause that fault now. If so, the log gets the moment.
bool BeginDrill(const Drills& drills, int rank, wire::Drill::Kind kind);

// Causes this rank's faults, but for those that only the owner of a collective or a gradient can.
void RunDrills(const Drills& drills, int rank);

}  // namespace rankherd
