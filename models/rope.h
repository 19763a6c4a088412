// Rotary position frequencies: plain, linear, Llama 3 and YaRN.
#pragma once

#include "models/config_reader.h"
#include "models/model_config.h"

namespace rankherd {

struct RopeDefaults {
  double theta = 10000;
  // How many pairs follow each coordinate of a position.
  std::vector<int64_t> sections = {};
  // The coordinates take turns from pair to pair. Otherwise each has a run of them.
  bool interleaved = false;
};

// For each pair of a head of `size`.
std::vector<float> PlainFrequencies(double theta, int64_t size);

// Reads transformers 5's `rope_parameters`, or 4's `rope_theta` and `rope_scaling`. Problems are
// left in `config`.
Rope ReadRope(ConfigReader& config, int64_t head_dim, int64_t max_positions,
              const RopeDefaults& defaults);

}  // namespace rankherd
