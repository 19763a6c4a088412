// The bytes of activations that one rank needs for a micro-batch's images.
#pragma once

#include "models/model_config.h"
#include "rankherd/v1/job.pb.h"
#include "sharding/mesh.h"

namespace rankherd {

struct TowerMemory {
  // The rank's rows of the images' features, for as long as the micro-batch lasts.
  double features = 0;
  // From forward until backward.
  double kept = 0;
  // The most that it needs for a moment, without a graph and in training.
  double in_layer = 0;
  double in_training = 0;
};

// With images as large as the job allows, and elements of `size` bytes. All 0 without a tower.
TowerMemory EstimateTower(const v1::JobSpec& job, const ModelConfig& config, const Mesh& mesh,
                          double image_tokens, double size);

}  // namespace rankherd
