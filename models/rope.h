// This file computes RoPE frequencies: unscaled, or with linear, Llama 3, YaRN or LongRoPE scaling.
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
  // The share of a head's channels that are rotated. If this is unset, the family rotates all of
  // them, and any other partial_rotary_factor is refused.
  std::optional<double> rotated_share = {};
  // Whether the family has LongRoPE, which older configs call "su" or "yarn".
  bool has_longrope = false;
};

// Returns the unscaled RoPE frequency of each channel pair of a head with `size` channels.
std::vector<float> PlainFrequencies(double theta, int64_t size);

// Reads `rope_parameters` (transformers 5), or `rope_theta` and `rope_scaling` (transformers 4).
// Any error is recorded in `config`.
Rope ReadRope(ConfigReader& config, int64_t head_dim, int64_t max_positions,
              const RopeDefaults& defaults);

// Reads the RoPE of the layers with full attention, and then that of the windowed layers. Unless
// the config has a section for each, scaling applies only to the first. The second then has
// `window_theta`, or the base of the first if that is unset.
std::vector<Rope> ReadRopesByLayerType(ConfigReader& config, int64_t head_dim,
                                       int64_t max_positions, const RopeDefaults& defaults,
                                       std::optional<double> window_theta);

}  // namespace rankherd
