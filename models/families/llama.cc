#include "models/families/families.h"

namespace rankherd {

ModelConfig ReadLlama(ConfigReader& reader) {
  const bool bias = reader.Flag("attention_bias");
  ModelConfig config = ReadDecoder(reader, {.attention = {.qkv_bias = bias, .output_bias = bias},
                                            .mlp = {.bias = reader.Flag("mlp_bias")},
                                            .max_positions = 2048});
  RefuseOtherFeatures(reader);
  return config;
}

}  // namespace rankherd
