// This file computes RoPE frequencies: unscaled, or with linear, Llama 3 or YaRN scaling.
#pragma once

#include "models/config_reader.h"
#include "models/model_config.h"

namespace rankherd {

struct RopeDefaults {
  double theta = 10000;
  // M-RoPE's mrope_section: the number of channel pairs that each position coordinate rotates.
  std::vector<int64_t> sections = {};
  // If this is true, the coordinates alternate from pair to pair (interleaved M-RoPE). Otherwise
  // each coordinate has a contiguous range of pairs.
  bool interleaved = false;
};

// Returns the unscaled RoPE frequency of each channel pair of a head with `size` channels.
std::vector<float> PlainFrequencies(double theta, int64_t size);

// Reads `rope_parameters` (transformers 5), or `rope_theta` and `rope_scaling` (transformers 4).
// Any error is recorded in `config`.
Rope ReadRope(ConfigReader& config, int64_t head_dim, int64_t max_positions,
              const RopeDefaults& defaults);

}  // namespace rankherd
