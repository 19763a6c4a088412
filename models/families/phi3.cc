// Phi-3 and Phi-4 store their projections fused, may rotate only a part of each head, and extend
// their context with LongRoPE.
#include "models/families/families.h"

namespace rankherd {

ModelConfig ReadPhi3(ConfigReader& reader) {
  ModelConfig config =
      ReadDecoder(reader, {.attention = {.window = ReadWindow(reader, {}), .fused = true},
                           .mlp = {.fused = true},
                           .max_positions = 4096,
                           .norm_eps = 1e-5,
                           .padding_token = 32000,
                           .rope = {.rotated_share = 1, .has_longrope = true}});
  // The published configs name code that has since become part of transformers.
  reader.Ignore({"auto_map"});
  reader.Only("full_attn_mod", 1);
  RefuseOtherFeatures(reader);
  return config;
}

}  // namespace rankherd
