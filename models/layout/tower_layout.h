// The blocks of a vision tower. It is small beside its decoder, so tensor parallelism does not cut
// it: each rank of the first stage has all of it, and the ranks divide the images.
#pragma once

#include "models/layout/weight_layout.h"

namespace rankherd {

void LayOutTower(WeightLayout& layout, const VisionConfig& vision);

}  // namespace rankherd
