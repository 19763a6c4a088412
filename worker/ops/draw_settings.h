// DrawSettings says how one token is sampled. All fields are doubles, so that the settings of many
// rows are also a tensor.
#pragma once

namespace rankherd {

struct DrawSettings {
  double temperature = 1;
  // A top-k of 1 is greedy decoding, and one below 1 turns top-k off.
  double top_k = 0;
  double top_p = 1;
  double min_p = 0;
  // The random number of the draw, in [0, 1).
  double uniform = 0;
};

}  // namespace rankherd
