// Mistral is Llama with an optional sliding window, which is in every layer unless the config lists
// the layers' types.
#include "models/families/families.h"

namespace rankherd {

ModelConfig ReadMistral(ConfigReader& reader) {
  ModelConfig config = ReadDecoder(
      reader, {.other_layer_type = "sliding_attention", .kv_heads = 8, .max_positions = 131072});
  const auto slides = [&](int64_t /*index*/) { return !reader.IsExplicitNull("sliding_window"); };
  AddWindows(reader, ReadOtherLayers(reader, config, slides), /*fallback=*/4096, config);
  RefuseOtherFeatures(reader);
  return config;
}

}  // namespace rankherd
