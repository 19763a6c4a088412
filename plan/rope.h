// Rotary position frequencies: plain, linear, Llama 3 and YaRN.
#pragma once

#include "plan/config_reader.h"
#include "plan/model_config.h"

namespace rankherd {

// Reads transformers 5's `rope_parameters`, or 4's `rope_theta` and `rope_scaling`. Problems are
// left in `config`.
Rope ReadRope(ConfigReader& config, int64_t head_dim, int64_t max_positions);

}  // namespace rankherd
