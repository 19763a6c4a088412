#include "models/families/families.h"

namespace rankherd {

ModelConfig ReadLlama(ConfigReader& reader) {
  ModelConfig config = ReadDecoder(reader, {.max_positions = 2048});
  config.qkv_bias = config.attention_output_bias = reader.Flag("attention_bias");
  config.mlp_bias = reader.Flag("mlp_bias");
  RefuseOtherFeatures(reader);
  return config;
}

}  // namespace rankherd
