// Mistral is Llama with an optional sliding window in every layer.
#include "models/families/families.h"

namespace rankherd {

ModelConfig ReadMistral(ConfigReader& reader) {
  ModelConfig config = ReadDecoder(
      reader,
      {.attention = {.window = ReadWindow(reader, 4096)}, .kv_heads = 8, .max_positions = 131072});
  RefuseOtherFeatures(reader);
  return config;
}

}  // namespace rankherd
