// This file estimates the activation memory that one rank's vision tower needs for a micro-batch.
#pragma once

#include "models/model_config.h"
#include "rankherd/v1/job.pb.h"
#include "sharding/mesh.h"

namespace rankherd {

struct TowerMemory {
  // The bytes of this rank's share of the image features, which live as long as the micro-batch.
  double features = 0;
  // The bytes of activations that are saved from the forward pass until the backward pass.
  double kept = 0;
  // The peak temporary bytes, without autograd (`in_layer`) and in training (`in_training`).
  double in_layer = 0;
  double in_training = 0;
};

// Returns the estimate for `image_tokens` tokens of the largest images that the job allows, with
// elements of `size` bytes. All fields are 0 if the model has no vision tower.
TowerMemory EstimateTower(const v1::JobSpec& job, const ModelConfig& config, const Mesh& mesh,
                          double image_tokens, double size);

}  // namespace rankherd
