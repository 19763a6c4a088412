// This file lays out the blocks of a vision tower. A tower is small compared with its decoder, so
// tensor parallelism does not split it. Each rank of the first pipeline stage computes with the
// whole tower, and the ranks split the images.
#pragma once

#include "models/layout/weight_layout.h"

namespace rankherd {

void LayOutTower(WeightLayout& layout, const VisionConfig& vision);

}  // namespace rankherd
